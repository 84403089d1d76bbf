"""Ties between kernels that the timer cannot tell apart.

Trainers divide by a group's spread, so the least noise between equal kernels would become a full advantage. Neighbours
are compared by the smaller of their uncertainties, so that no kernel reaches a faster one by being noisy.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from kernelbench_env.rewards import paid_speedup
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Verdict

_TIMINGS = ("speedup", "own_speedup", "kernel_ms", "reference_ms", "limit_ms")
_MOST_UNCERTAINTY = 0.02  # or a whole group of noisy kernels would tie across clear differences
_LEAST_SHARE_UNCERTAINTY = 0.005


def tie_speeds(verdicts: Sequence[Verdict], settings: EnvSettings) -> list[Verdict]:
    """The verdicts to one problem, where those alike in paid speed and in `own_share` share their mean figures."""

    def of_pay(verdict: Verdict) -> float:
        return (settings.pays_own_work and verdict.own_uncertainty) or verdict.uncertainty or 0

    def reach(members: Sequence[int], least: float = 0.0) -> float:
        uncertainty = min(_MOST_UNCERTAINTY, *(of_pay(verdicts[index]) for index in members))
        return settings.tie_errors * math.sqrt(2) * max(least, uncertainty)

    speeds = {
        n: math.log(speedup) for n, verdict in enumerate(verdicts) if (speedup := paid_speedup(verdict, settings))
    }
    tied = list(verdicts)
    for alike in _runs(speeds, reach):
        shares = {n: verdicts[n].own_share or 0 for n in alike}
        for members in (
            _runs(shares, lambda members: reach(members, _LEAST_SHARE_UNCERTAINTY))
            if settings.pays_own_work
            else [alike]
        ):
            columns = {name: [getattr(verdicts[n], name) for n in members] for name in (*_TIMINGS, "own_share")}
            means = {
                name: statistics.geometric_mean(column) if name in _TIMINGS else statistics.fmean(column)
                for name, column in columns.items()
                if None not in column and len(set(column)) > 1
            }
            for n in members:
                tied[n] = verdicts[n].model_copy(update=means)
    return tied


def _runs(values: dict[int, float], reach: Callable[[Sequence[int]], float]) -> Iterator[list[int]]:
    """Runs of near neighbours. One that spans over twice their reach is cut at its widest gap."""
    order = sorted(values, key=values.__getitem__)
    gaps = {cut: values[high] - values[low] for cut, (low, high) in enumerate(itertools.pairwise(order), start=1)}
    cuts = [cut for cut, gap in gaps.items() if gap > reach(order[cut - 1 : cut + 1])]
    if not cuts and gaps and sum(gaps.values()) > 2 * reach(order):
        cuts = list(gaps)
    if not cuts:
        yield from filter(None, [order])
        return
    cut = max(cuts, key=gaps.__getitem__)
    for side in (order[:cut], order[cut:]):
        yield from _runs({n: values[n] for n in side}, reach)
