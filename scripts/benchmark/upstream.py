"""KernelBench's own evaluator at its best: everything built in parallel first, then a fresh process per solution."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CORRECTNESS_TRIALS, TIMING_TRIALS = 5, 100


def evaluate(jobs: list[tuple[str, str]], capability: str, timeout: float) -> dict[str, Any]:
    """For pairs of a problem's source and a solution."""
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        folders = [Path(root, str(n)) for n in range(len(jobs))]
        for folder, job in zip(folders, jobs, strict=True):
            folder.mkdir()
            (folder / "job.json").write_text(json.dumps(job))
        started = time.monotonic()
        to_build = [folder for folder, (_, code) in zip(folders, jobs, strict=True) if "triton.jit" not in code]
        built = dict(zip(to_build, pool.map(lambda f: _run("build", f, capability, 900), to_build), strict=True))
        build_seconds = time.monotonic() - started
        # What failed to build is not built a second time.
        results = [
            built[f] if built.get(f, {}).get("status") == "compile_error" else _run("score", f, capability, timeout)
            for f in folders
        ]
        return {"build_seconds": build_seconds, "seconds": time.monotonic() - started, "results": results}


def _run(step: str, folder: Path, capability: str, timeout: float) -> dict[str, Any]:
    environment = os.environ | {"TORCH_CUDA_ARCH_LIST": capability, "TRITON_CACHE_DIR": str(folder / "triton")}
    command, result, started = [sys.executable, __file__, step, str(folder)], folder / f"{step}.json", time.monotonic()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet, process_group=0) as process:
        try:
            process.wait(timeout)
            outcome = json.loads(result.read_text()) if result.exists() else {"status": "runtime_error"}
        except subprocess.TimeoutExpired:
            outcome = {"status": "timeout"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    outcome["seconds"] = time.monotonic() - started
    print("upstream:", step, folder.name, json.dumps(outcome), file=sys.stderr, flush=True)
    return outcome


def _step(step: str, folder: Path) -> dict[str, Any]:
    from kernelbench import eval as upstream

    problem, code = json.loads((folder / "job.json").read_text())
    if step == "build":
        ok, _, error = upstream.build_compile_cache(code, build_dir=str(folder))
        return {"status": "compile_error" if not ok and "Error building extension" in error else "built"}
    result = upstream.eval_kernel_against_ref(
        problem,
        code,
        num_correct_trials=CORRECTNESS_TRIALS,
        num_perf_trials=TIMING_TRIALS,
        measure_performance=True,
        build_dir=str(folder),
        backend="triton" if "triton.jit" in code else "cuda",
    )
    if result is None or not result.compiled:
        return {"status": "compile_error"}
    if result.correctness:
        return {"status": "correct", "speedup": result.ref_runtime / result.runtime}
    status = "runtime_error" if "runtime_error" in result.metadata else "wrong"
    return {"status": status, "detail": str(result.metadata)[:600]}


if __name__ == "__main__":
    Path(sys.argv[2], f"{sys.argv[1]}.json").write_text(json.dumps(_step(sys.argv[1], Path(sys.argv[2]))))
