"""Running figures. Samples are counted as they come, since a long run's do not fit in memory."""

import math
from collections import Counter

from kernelbench_env.runs.records import DropCause, Outcome, Sample
from kernelbench_env.verdict import Status

FAST_P = (0, 1, 1.2, 2)


class Tally:
    def __init__(self) -> None:
        self.statuses: Counter[Status] = Counter()
        self.dropped: Counter[DropCause] = Counter()
        self.kept = 0
        self._signals: Counter[bool] = Counter()
        self._faster_than: Counter[float] = Counter()
        self._reward = 0.0
        self._cut_off = 0
        self._tokens = 0

    def add_sample(self, sample: Sample) -> None:
        self.statuses[sample.verdict.status] += 1
        self._faster_than.update(p for p in FAST_P if (sample.verdict.speedup or 0) > p)
        self._reward += sample.reward or 0
        self._cut_off += sample.cut_off
        self._tokens += sample.completion_tokens

    def add_outcome(self, outcome: Outcome) -> None:
        if outcome.signal is not None:
            self._signals[outcome.signal] += 1
        if outcome.dropped:
            self.dropped[outcome.dropped] += 1
        else:
            self.kept += 1

    def sample_metrics(self) -> dict[str, float]:
        """Unscored samples say nothing about the model, so only their own share and the lengths count them."""
        total = self.statuses.total()
        metrics: dict[str, float] = {"samples": total}
        if scored := total - self.statuses[Status.UNSCORED]:
            metrics["mean_reward"] = self._reward / scored
            metrics["correctness"] = self.statuses[Status.CORRECT] / scored
            metrics |= {f"fast_{p}": self._faster_than[p] / scored for p in FAST_P}
        if total:
            metrics["cut_off"] = self._cut_off / total
            metrics["completion_tokens"] = self._tokens / total
            metrics |= {f"status/{status}": self.statuses[status] / total for status in Status}
        return metrics

    def group_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {"kept": self.kept}
        if settled := self._signals.total():
            metrics["no_signal_share"] = self._signals[False] / settled
        return metrics | {f"dropped/{cause}": self.dropped[cause] for cause in DropCause}


def figure(value: float, decimals: int = 2) -> str:
    """With more decimals where two significant digits need them, so that a speedup of 0.0014 does not read as 0."""
    if 0 < abs(value) < 1:
        decimals = max(decimals, 1 - math.floor(math.log10(abs(value))))
    return f"{value:.{decimals}f}"
