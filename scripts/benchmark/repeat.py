"""How well repeated scorings of one kernel agree, on an idle host or beside busy loops.

Prints one JSON line for each verdict, with its evidence, and one for each solution. The scorings of a solution come in
separate rounds, so that each has a batch and draws of its own.
"""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import Scorer, open_scorer
from kernelbench_env.verdict import Status, Verdict
from scripts.benchmark.solutions import Solution, cpu_solutions, emit, read_solutions

STEADY, STEADY_BESIDE_LOOPS = 0.015, 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", help="by default the C++ kernels in `kernels/`")
    parser.add_argument("--first", type=int, default=20, help="how many of the correct solutions")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--busy", type=int, default=0, help="then one more round, beside this many busy loops")


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    solutions = read_solutions(arguments.folder, arguments.dataset) if arguments.folder else cpu_solutions()
    async with open_scorer(settings) as scorer:
        first = zip(solutions, await one_round(scorer, solutions, 0), strict=True)
        chosen = [(each, verdict) for each, verdict in first if verdict.status is Status.CORRECT][: arguments.first]
        solutions, rounds = [each for each, _ in chosen], [[verdict for _, verdict in chosen]]
        rounds += [await one_round(scorer, solutions, n) for n in range(1, arguments.rounds)]
        with busy_loops(arguments.busy):
            loaded = await one_round(scorer, solutions, arguments.rounds) if arguments.busy else []
        print(f"{scorer.metrics().get('regrades', 0):g} were graded again")
    medians, steady = [], 0
    for solution, verdicts in zip(solutions, zip(*rounds, strict=True), strict=True):
        medians.append(median := statistics.median(map(paid, verdicts)))
        spread = max(abs(paid(verdict) / median - 1) for verdict in verdicts) if median else 1.0
        steady += spread <= STEADY
        emit(problem=solution.problem.id, median=median, spread=spread, statuses=Counter(v.status for v in verdicts))
    print(f"{steady} of {len(solutions)} stay within {STEADY:.1%} of their median")
    if loaded:
        scored = [abs(paid(v) / idle - 1) for v, idle in zip(loaded, medians, strict=True) if v.status != "unscored"]
        near = sum(error <= STEADY_BESIDE_LOOPS for error in scored)
        print(f"Beside {arguments.busy} busy loops, {len(scored)} of {len(loaded)} are scored, and {near} of those are")
        print(
            f"within {STEADY_BESIDE_LOOPS:.0%} of their median. The furthest is {max(scored, default=0):.0%} from it."
        )


def paid(verdict: Verdict) -> float:
    return verdict.own_speedup or verdict.speedup or 0.0


async def one_round(scorer: Scorer, solutions: list[Solution], number: int) -> list[Verdict]:
    # The comment keeps the scorer from answering from memory.
    verdicts = await asyncio.gather(*(scorer.score(each.problem, f"{each.code}\n# {number}\n") for each in solutions))
    for solution, verdict in zip(solutions, verdicts, strict=True):
        emit(problem=solution.problem.id, round=number, verdict=verdict.model_dump(mode="json"))
    return verdicts


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        yield
