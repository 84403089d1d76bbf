"""The scorer under load, for docs/measurements.md.

gpu   the wait for a verdict on a new Triton ReLU; then the largest problems interleaved, with a hoarder among them
soak  many submissions on the CPU device, a tenth of them crashing or hanging, while watching the process tree
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from kernelbench_env.config import ScoringSettings
from kernelbench_env.languages import BUNDLED
from kernelbench_env.problem import Problem
from kernelbench_env.problems import DEFAULT_DATASET, load_problem
from kernelbench_env.scorers import Scorer, open_scorer
from tests.support.kernels import SQUARE

MAP = """import ctypes, torch, triton, triton.language as tl

@triton.jit
def kernel(source, target, n):
    i = tl.program_id(0).to(tl.int64) * 2048 + tl.arange(0, 2048)
    x = tl.load(source + i, mask=i < n)
    tl.store(target + i, {expression}, mask=i < n)

def mapped(x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel())
    return y

class ModelNew(Model):
    def forward(self, x):
        {body}
"""
HOARD = """pointer, driver = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1")
        while x.data_ptr() and driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(1 << 28)) == 0:
            pass
        return mapped(x)"""
CONV = "torch.nn.functional.conv1d(x, self.conv1d.weight, None, self.conv1d.stride, 0, self.conv1d.dilation)"
POOL = """import torch, triton, triton.language as tl

@triton.jit
def kernel(source, target, n, side, out_side, K: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    corner = i // (out_side * out_side) * side * side + i // out_side % out_side * K * side + i % out_side * K
    total = tl.zeros((256,), tl.float32)
    for j in range(K * K):
        total += tl.load(source + corner + j // K * side + j % K, mask=i < n, other=0.0)
    tl.store(target + i, total / (K * K), mask=i < n)

class ModelNew(Model):
    def forward(self, x):
        k, side = self.avg_pool.kernel_size, x.shape[-1]
        y = x.new_empty(*x.shape[:2], side // k, side // k)
        kernel[(triton.cdiv(y.numel(), 256),)](x, y, y.numel(), side, side // k, k)
        return y
"""
LARGEST = [
    ("1/38", "correct", MAP.format(expression="tl.abs(x)", body="return x / mapped(x).mean(1, keepdim=True)")),
    ("1/45", "correct", POOL),
    ("1/76", "no_kernel", MAP.format(expression="x", body=f"return mapped({CONV})")),
    ("1/38", "runtime_error", MAP.format(expression="x", body=HOARD)),
    ("1/45", "wrong", POOL.replace("total / (K * K)", "total / K")),
    ("1/76", "wrong", MAP.format(expression="x * 1.01", body=f"return mapped({CONV})")),
    ("1/38", "correct", MAP.format(expression="tl.maximum(x, -x)", body="return x / mapped(x).mean(1, keepdim=True)")),
]
FAILURES = [("runtime_error", "import ctypes; ctypes.string_at(0)"), ("timeout", "while True: pass")]


async def on_gpu(scorer: Scorer, dataset: str) -> None:
    relu = load_problem("1/19", dataset)
    for expression in ("tl.maximum(x, 0.0)", "tl.where(x > 0, x, 0.0)"):
        started = time.monotonic()
        verdict = await scorer.score(relu, MAP.format(expression=expression, body="return mapped(x)"))
        print(f"ReLU: {verdict.status} in {time.monotonic() - started:.2f} s {verdict.stage_seconds}", flush=True)
    # One after another, since the queue would otherwise sort them by problem.
    for id, expected, code in LARGEST:
        verdict = await scorer.score(load_problem(id, dataset), code)
        print(f"{id}: expected {expected}, got {verdict.status}. {verdict.feedback[:150]}", flush=True)


async def soak(scorer: Scorer, count: int, cache_dir: Path) -> None:
    problem: Problem = SQUARE
    good, outcomes = BUNDLED["cpp"].canary()[1], Counter[str]()

    async def score(n: int) -> None:
        expected, line = FAILURES[n // 10 % 2] if n % 10 == 9 else ("correct", "pass")
        code = good.replace("        return ext", f"        {line}\n        return ext") + f"# {time.time()} {n}\n"
        verdict = await scorer.score(problem, code)
        outcomes["as expected" if verdict.status == expected else f"{verdict.status} for {expected}"] += 1

    print(json.dumps(footprint(cache_dir)), flush=True)
    for batch in (count // 20, count // 2, count - count // 20 - count // 2):
        started = time.monotonic()
        await asyncio.gather(*map(score, range(batch)))
        row = {"queued": batch, "seconds": round(time.monotonic() - started, 1), **outcomes, **footprint(cache_dir)}
        print(json.dumps(row), flush=True)


def footprint(cache_dir: Path) -> dict[str, int]:
    time.sleep(1)  # the last runner is still being removed
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    files = [*cache_dir.rglob("*"), *Path(tempfile.gettempdir()).rglob("*")]
    return {
        "processes": len(tree),
        "descriptors": sum(process.num_fds() for process in tree),
        "resident_mb": sum(process.memory_info().rss for process in tree) >> 20,
        "disk_mb": sum(file.stat().st_size for file in files if file.is_file()) >> 20,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("gpu", "soak"))
    parser.add_argument("--count", type=int, default=2000, help="submissions in the soak")
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    parser.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir)
    arguments = parser.parse_args()
    if arguments.what == "gpu":
        async with open_scorer(ScoringSettings(language="triton", cache_dir=arguments.cache_dir)) as scorer:
            await on_gpu(scorer, arguments.dataset)
        return
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        Path(tempfile.gettempdir()).chmod(0o755)
        async with open_scorer(ScoringSettings(devices="cpu", run_timeout=3, cache_dir=arguments.cache_dir)) as scorer:
            await soak(scorer, arguments.count, arguments.cache_dir)


if __name__ == "__main__":
    asyncio.run(main())
