"""Running figures. Samples are counted as they come, since a long run's do not fit in memory."""

import math
from collections import Counter

from kernelbench_env.runs.records import DropCause, Outcome, Sample
from kernelbench_env.verdict import Status

FAST_P = (0, 1, 1.2, 2)


class _Mean:
    total = 0.0
    count = 0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    @property
    def value(self) -> float:
        return self.total / self.count


class Tally:
    def __init__(self) -> None:
        self.statuses: Counter[Status] = Counter()
        self.dropped: Counter[DropCause] = Counter()
        self.kept = 0
        self._signals: Counter[bool] = Counter()
        self._faster_than: Counter[float] = Counter()
        self._speedups, self._own_speedups, self._own_shares = _Mean(), _Mean(), _Mean()
        self._worst_workloads, self._tool_calls = _Mean(), _Mean()
        self._reward = 0.0
        self._cut_off = 0
        self._tokens = 0

    def add_sample(self, sample: Sample) -> None:
        verdict = sample.verdict
        self.statuses[verdict.status] += 1
        if verdict.speedup:
            self._faster_than.update(p for p in FAST_P if verdict.speedup > p)
            self._speedups.add(math.log(verdict.speedup))
        if verdict.own_speedup:
            self._own_speedups.add(math.log(verdict.own_speedup))
        if verdict.own_share is not None:
            self._own_shares.add(verdict.own_share)
        if verdict.workloads:
            self._worst_workloads.add(math.log(min(workload.speedup for workload in verdict.workloads)))
        if sample.tools:
            self._tool_calls.add(sum(len(step.calls) for step in sample.steps))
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
        logs = {
            "speedup": self._speedups,
            "own_speedup": self._own_speedups,
            "worst_workload": self._worst_workloads,
        }
        metrics |= {f"geomean_{name}": math.exp(mean.value) for name, mean in logs.items() if mean.count}
        means = {"mean_own_share": self._own_shares, "tool_calls": self._tool_calls}
        metrics |= {name: mean.value for name, mean in means.items() if mean.count}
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
