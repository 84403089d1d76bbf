"""How long a submission is timed, and in how many runners. Imports no torch.

A process keeps the memory that it was dealt, on the host and on the device, and with it an error that more calls do not
average out. So noisy times are measured in several stints, each in a new runner.
"""

import statistics
from typing import NamedTuple

from kernelbench_env.judge import timing

# On the CPU device every call is noisy, and more runners would double the cost of every verdict.
SECONDS = {"cuda": 8.0, "cpu": 0.0}
SHARE_OF_RUN_TIMEOUT = 0.25
START_SHARE_OF_SECONDS = 0.25
TARGET_UNCERTAINTY = 0.003


class Stint(NamedTuple):
    pairs: list[timing.Pair]
    seconds: float  # of those pairs alone, without traced calls


class Schedule:
    def __init__(self, kind: str, run_seconds_left: float, start_seconds: float) -> None:
        """`start_seconds` is what the submission took to load and warm up, which each new runner would cost again."""
        self._left = min(SECONDS[kind], SHARE_OF_RUN_TIMEOUT * run_seconds_left)
        self.changes_runners = start_seconds <= START_SHARE_OF_SECONDS * self._left
        self._start_seconds = start_seconds if self.changes_runners else 0.0
        self._overheads: list[float] = []
        self._next_seconds = 0.0
        self.pairs: list[timing.Pair] = []

    def record(self, stint: Stint, seconds: float) -> None:
        """`seconds` is all that the stint took, with any change of runner before it."""
        self._left -= seconds
        self._overheads.append(seconds - stint.seconds + (0.0 if self.pairs else self._start_seconds))
        self._next_seconds = statistics.fmean(self._overheads) + max(stint.seconds, self.stint_seconds)
        self.pairs += stint.pairs

    @property
    def stint_seconds(self) -> float:
        """No less is spent on timed calls than on what surrounds them."""
        return max(timing.BUDGET_SECONDS, min(self._overheads, default=0.0))

    @property
    def goes_on(self) -> bool:
        if self._next_seconds > self._left or timing.is_slow(self.pairs):
            return False
        if self.changes_runners:
            return timing.uncertainty(self.pairs) > TARGET_UNCERTAINTY
        return timing.standard_error(self.pairs) > timing.TARGET_ERROR
