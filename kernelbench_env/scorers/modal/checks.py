"""What the `gpu_tests`, `score` and `inspect` entry points do in their containers."""

import asyncio
import contextlib
import gzip
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelbench_env import scorers
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import devices
from kernelbench_env.scorers.modal.jobs import PROGRAM, run_folder
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status


def gpu_tests(folder: Path, arguments: Sequence[str]) -> int:
    """`folder` holds the tests but not the package, so they import the installed wheel."""
    if not devices.visible_gpus():
        raise HostError("No GPU is visible, so every test would be skipped.")
    return subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", *arguments], cwd=folder)


def inspect(volume: Path, name: str, arguments: Sequence[str]) -> int:
    folder = run_folder(volume, name)
    if not folder.is_dir():
        names = ", ".join(sorted(run.parent.name for run in volume.glob("*/run"))) or "none"
        raise InputError(f"The volume has no run named {name}. It has: {names}.")
    return subprocess.call([*PROGRAM, "inspect", str(folder), *arguments], cwd=folder.parent)


async def score(problem_json: str, completion: str, settings_json: str, profile: bool) -> dict[str, Any]:
    """Plain data: `error`, or `verdict`, with `trace` or `trace_error` if a correct solution was to be profiled."""
    problem, settings = Problem.model_validate_json(problem_json), ScoringSettings.model_validate_json(settings_json)
    try:
        async with scorers.open_scorer(settings) as scorer:
            verdict = await scorer.score(problem, completion)
    except KernelBenchEnvError as error:
        return {"error": str(error)}
    result: dict[str, Any] = {"verdict": verdict.model_dump_json()}
    if profile and verdict.status is Status.CORRECT:
        try:
            result["trace"] = await asyncio.to_thread(trace, problem, extract_code(completion) or "", settings)
        except HostError as error:
            result["trace_error"] = str(error)
    return result


def trace(problem: Problem, code: str, settings: ScoringSettings) -> bytes:
    """A gzipped Chrome trace. The code runs unconfined, so this is for a container that holds nothing else."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "problem.py").write_text(problem.source)
        (folder / "solution.py").write_text(code)
        command = [sys.executable, "-m", f"{__package__}.profiling", settings.precision]
        seconds = settings.build_timeout + settings.run_timeout
        try:
            errors = subprocess.run(command, cwd=folder, capture_output=True, timeout=seconds).stderr
        except subprocess.TimeoutExpired:
            raise HostError(f"Profiling took over {seconds:g} s.") from None
        with contextlib.suppress(OSError):
            return gzip.compress((folder / "trace.json").read_bytes())
        raise HostError(f"Profiling failed: {errors.decode(errors='replace')[-1000:]}")
