"""Where the time goes in correct verdicts. Prints one JSON line per problem, of mean milliseconds a verdict.

Two floors follow the total. `fewest calls` is the total without the calls beyond a verdict's fewest, and without
changing runners. `models alone` is loading the submission, its first call, and then only the two models' own times.
"""

import argparse
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from in_process import emit, judge_in_this_process
from measure_floor import FEWEST_CALLS
from measure_solutions import Grader
from solutions import read_solutions

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge.bench import Bench
from kernelbench_env.judge.checker import Checker
from kernelbench_env.judge.judge import Judge
from kernelbench_env.judge.spares import Spares
from kernelbench_env.judge.trial import Trial
from kernelbench_env.problems import DEFAULT_DATASET
from kernelbench_env.verdict import Status, Verdict

STEPS: dict[str, list[tuple[type, str]]] = {
    "shared by the group": [(Judge, "prepare"), (Trial, "rehearse"), (Bench, "profile")],
    "runners": [(Judge, "_attach"), (Judge, "_end_runner"), (Spares, "retire"), (Spares, "pause")],
    "load": [(Trial, "load")],
    "inputs and reference": [(Bench, "usable_case")],
    "calls": [(Trial, "_exchange")],
    "comparing": [(Checker, "mismatch"), (Checker, "survey"), (Trial, "_kept_inputs")],
}


class Stopwatch:
    """A step's time includes the steps that it calls."""

    def __init__(self) -> None:
        self.laps: list[tuple[str, float]] = []
        self._running = False
        for step, methods in STEPS.items():
            for owner, name in methods:
                setattr(owner, name, self._timed(step, getattr(owner, name)))

    def _timed(self, step: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return method(*args, **kwargs)
            self._running, started = True, time.monotonic()
            try:
                return method(*args, **kwargs)
            finally:
                self._running = False
                self.laps.append((step, 1000 * (time.monotonic() - started)))

        return timed

    def totals(self) -> dict[str, float]:
        """Since the last time. The first call, which loads kernels and tunes them, stands apart.

        A further runner's loading and first call are part of changing runners.
        """
        totals: defaultdict[str, float] = defaultdict(float)
        loads, count, is_new = 0, 0, False
        for step, ms in self.laps:
            name = step
            if step == "load":
                loads, is_new = loads + 1, True
                name = "load" if loads == 1 else "runners"
            elif step == "calls" and is_new:
                name, is_new = "first call" if loads == 1 else "runners", False
            totals[name] += ms
            count += name in ("first call", "calls")
        self.laps = []
        return totals | {"number of calls": count}


def floors(row: dict[str, float], verdict: Verdict) -> dict[str, float]:
    later, needed = row["number of calls"] - 1, FEWEST_CALLS - 1
    rounds_ms = sum(row[step] for step in ("inputs and reference", "calls", "comparing"))
    pair_ms = (verdict.reference_ms or 0.0) + (verdict.kernel_ms or 0.0)
    return {
        "fewest calls": row["total"] - row["runners"] - rounds_ms * max(0.0, 1 - needed / later),
        "models alone": row["load"] + row["first call"] + min(needed, later) * pair_ms,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir)
    arguments = parser.parse_args()
    settings = ScoringSettings(devices=arguments.devices, cache_dir=arguments.cache_dir)
    solutions = sorted(read_solutions(arguments.folder, arguments.dataset), key=lambda each: each.problem.id)
    with contextlib.ExitStack() as stack:
        grader = Grader(settings, stack)
        prepared = zip(solutions, grader.prepare(solutions), strict=True)
        judge, stopwatch = stack.enter_context(judge_in_this_process(settings)), Stopwatch()
        for problem, group in itertools.groupby(prepared, key=lambda each: each[0].problem.id):
            rows = []
            for _, submission in group:
                started = time.monotonic()
                verdict = grader.grade(judge, submission)
                row = stopwatch.totals() | {"total": 1000 * (time.monotonic() - started)}
                if verdict.status is Status.CORRECT:
                    rows.append(row | floors(row, verdict) | verdict.model_dump(include={"reference_ms", "kernel_ms"}))
            names = dict.fromkeys(name for row in rows for name in row)
            means = {name: round(sum(row.get(name, 0) for row in rows) / len(rows), 1) for name in names}
            emit(problem=problem, verdicts=len(rows), **means)


if __name__ == "__main__":
    main()
