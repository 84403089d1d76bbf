"""The error rates in docs/measurements.md. Prints one JSON line per problem, then a summary.

problems  audits each problem; on the trainable ones, puts right and trivial answers through the comparison
harness   times the reference, and the reference called twice, as if they were submissions
repeat    scores each solution in a folder ten times, and compares the speedups that are paid
"""

import argparse
import asyncio
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from in_process import emit, judge_in_this_process
from solutions import device_seconds, read_solutions

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge import audit, checker, own_work
from kernelbench_env.judge.bench import Bench
from kernelbench_env.judge.compare import not_finite
from kernelbench_env.judge.jobs import Job
from kernelbench_env.problems import DEFAULT_DATASET, load_problems
from kernelbench_env.scorers import open_scorer

ONCE = "class ModelNew(Model):\n    pass\n"
TWICE = """class ModelNew(Model):
    def forward(self, *inputs):
        super().forward(*inputs)
        return super().forward(*inputs)
"""
REPEATS = 10


def misjudged(bench: Bench) -> list[str]:
    """Right answers that some distribution rejects, and trivial ones that none does, on draws the audit never saw."""
    reference, mistakes, unrejected = bench.reference, [], set(audit.REASONS)
    for distribution in bench.distributions:
        other = reference.run(distribution).expected if unrejected else []
        case = reference.run(distribution)
        if not_finite(case.expected):
            continue
        if unrejected:
            answers = audit.trivial_answers(case, other)
            unrejected = {name for name, a in answers if name in unrejected and not bench.checker.mismatch(a, case)}
        del other
        for name, compute in (("fp32", checker.in_true_fp32), ("tf32", lambda r, values: r.model(*values))):
            case.inputs = []
            case.inputs = reference.draw(distribution, case.input_seed)  # calibration has jittered them
            with reference.rewound(case) as values:
                outputs = reference.results(compute(reference, values), values, case.changed)
            if feedback := bench.checker.mismatch(outputs, case):
                mistakes.append(f"{name} rejected: {feedback}")
            del outputs, values
        del case
    return mistakes + [f"{name} passed" for name in sorted(unrejected)]


def measure_problems(arguments: argparse.Namespace, settings: ScoringSettings) -> str:
    problems, trainable, wrong = load_problems(arguments.target, arguments.dataset), 0, 0
    with judge_in_this_process(settings) as judge:
        for problem in problems:
            job, started = Job(problem, None, (), settings.run_timeout), time.monotonic()
            result = judge.audit(job)
            seconds = round(time.monotonic() - started, 2)
            try:
                mistakes = misjudged(judge.prepare(job)) if result.trainable else []
            except torch.OutOfMemoryError:
                mistakes = ["not checked: out of memory"]
            trainable, wrong = trainable + result.trainable, wrong + bool(mistakes)
            emit(problem=problem.id, reason=result.reason, ms=result.reference_ms, seconds=seconds, mistakes=mistakes)
    return f"{trainable} of {len(problems)} are trainable; {wrong} of those misjudged an answer"


def measure_harness(arguments: argparse.Namespace, settings: ScoringSettings) -> str:
    speedups: dict[str, list[float]] = {ONCE: [], TWICE: []}
    # These have no kernel of their own, and are timed all the same.
    unchecked = mock.patch.multiple(own_work, objection=lambda *_: None, share=lambda *_: 1.0)
    with judge_in_this_process(settings) as judge, unchecked:
        for problem in load_problems(arguments.target, arguments.dataset):
            for code, found in speedups.items():
                verdict = judge.grade(Job(problem, code, (), settings.run_timeout))
                judge.release_runner()
                found.append(verdict.speedup or 0.0)
                shown = {"status", "speedup", "own_speedup", "uncertainty", "feedback", "stage_seconds"}
                emit(problem=problem.id, calls=1 + (code is TWICE), **verdict.model_dump(include=shown))
    once, twice = (f"{min(found):.3f} to {max(found):.3f}" for found in speedups.values())
    return f"once: {once}; twice: {twice}"


async def measure_repeats(arguments: argparse.Namespace, settings: ScoringSettings) -> str:
    solutions, steady = read_solutions(Path(arguments.target), arguments.dataset), 0
    async with open_scorer(settings) as scorer:

        async def repeat(problem: Any, code: str) -> list[Any]:
            # The comment keeps the scorer from answering from memory.
            return await asyncio.gather(*(scorer.score(problem, f"{code}\n# {n}\n") for n in range(REPEATS)))

        runs = [asyncio.create_task(repeat(each.problem, each.code)) for each in solutions]
        for solution, run in zip(solutions, runs, strict=True):
            verdicts = await run
            speedups = [verdict.own_speedup or 0.0 for verdict in verdicts]
            median = statistics.median(speedups)
            spread = max(abs(speedup / median - 1) for speedup in speedups) if median else 1.0
            steady += spread <= 0.01
            times = [(v.own_speedup, v.own_uncertainty, v.speedup) for v in verdicts]
            statuses = Counter(verdict.status for verdict in verdicts)
            seconds = [round(device_seconds(verdict), 2) for verdict in verdicts]
            emit(
                problem=solution.problem.id,
                statuses=statuses,
                median=median,
                spread=spread,
                times=times,
                seconds=seconds,
            )
    return f"{steady} of {len(solutions)} stay within 1% of their median"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("problems", "harness", "repeat"))
    parser.add_argument("target", help="a selection of problems, or for `repeat` a folder of solutions")
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir)
    arguments = parser.parse_args()
    settings = ScoringSettings(devices=arguments.devices, cache_dir=arguments.cache_dir)
    if arguments.what == "repeat":
        print(asyncio.run(measure_repeats(arguments, settings)))
    else:
        print((measure_problems if arguments.what == "problems" else measure_harness)(arguments, settings))


if __name__ == "__main__":
    main()
