"""How a verdict's cost grows with the number of its problem's workloads.

The prompt's example is scored alone, several times for each number. It has weights, so each verdict loads it anew.
"""

import argparse
import time
from statistics import median

import psutil

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.devices import visible_gpus
from kernelbench_env.languages import language_named
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import open_scorer
from scripts.benchmark.solutions import device_seconds, emit

REDEFINED = """
rows = 1

def get_inputs():
    return [torch.randn(rows, 2000)]

def get_workloads():
    return [{{"rows": rows}} for rows in {rows}]
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 4, 48, 192, 1001])
    parser.add_argument("--rows", type=int, default=16384, help="of the largest. The others are evenly below it.")
    parser.add_argument("--rounds", type=int, default=5)


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    async with open_scorer(settings) as scorer:
        example = language_named(scorer.device.language).example
        source, code = ((example / name).read_text() for name in ("problem.py", "solution.py"))
        for count in arguments.counts:
            rows = [arguments.rows - n * arguments.rows // count for n in range(count)]
            problem = Problem(id=str(count), name="rows", source=source + REDEFINED.format(rows=rows))
            held, whole = [], []
            for n in range(arguments.rounds):
                started = time.monotonic()
                verdict = await scorer.score(problem, f"{code}# {n}\n")
                held.append(device_seconds(verdict))
                whole.append(time.monotonic() - started)
            host_bytes = max(each.memory_info().rss for each in psutil.Process().children())
            emit(
                workloads=count,
                status=verdict.status,
                feedback=verdict.feedback[:100],
                seconds=round(median(whole), 2),
                device_seconds=round(median(held), 2),
                largest_process_mib=host_bytes >> 20,
                gpu_mib=sum(gpu.used_bytes for gpu in visible_gpus()) >> 20,
            )
