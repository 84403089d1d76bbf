"""Many submissions on the CPU device, a tenth of them crashing or hanging, while watching the process tree."""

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
from kernelbench_env.scorers import Scorer, open_scorer
from tests.support.kernels import SQUARE

FAILURES = [("runtime_error", "import ctypes; ctypes.string_at(0)"), ("timeout", "while True: pass")]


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=int, default=2000, help="of submissions")


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        Path(tempfile.gettempdir()).chmod(0o755)
        async with open_scorer(settings.model_copy(update={"devices": "cpu", "run_timeout": 3})) as scorer:
            await soak(scorer, arguments.count, arguments.cache_dir)
