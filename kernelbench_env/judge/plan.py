"""Which calls a submission gets, as data. Imports no torch.

The plan is fixed before any submission runs. Every call has new inputs and a checked output, whatever else it is for.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kernelbench_env.protocols import SHIFTED, WIDEST, GradingProtocol

SERIES = 3  # of timed calls, at least: one for each distribution, unless there are as many workloads


class Offer(NamedTuple):
    """The inputs that the reference accepts at one timed workload."""

    distributions: Sequence[str]
    probes: Sequence[str] = ()

    def distribution(self, series: int) -> str:
        return self.distributions[series % len(self.distributions)]


@dataclass(frozen=True)
class Planned:
    workload: int
    distribution: str
    kind: Literal["time", "trace", "profile"] = "time"  # only the times of turns are paid
    series: int = 0


@dataclass(frozen=True)
class Plan:
    checks: tuple[Planned, ...]
    """Siblings make these side by side. The first of each workload loads and tunes their kernels."""
    turns: tuple[Planned, ...]
    """They take turns at these, on a quiet device."""
    last_traces: tuple[Planned, ...]
    """For those in whose output no trace has yet found a value that torch did not make."""


def make_plan(protocol: GradingProtocol, timed: Sequence[Offer], workloads: int, timed_calls: int) -> Plan:
    """The timed ones are the first of the workloads. With no `timed_calls`, it only checks."""
    watched: Literal["time", "trace"] = "trace" if protocol.needs_own_work else "time"
    checks, turns, each = list[Planned](), list[Planned](), -(-SERIES // len(timed))
    for series in range(each * len(timed) if timed_calls else 0):
        workload, distribution = series // each, timed[series // each].distribution(series)
        turns += [Planned(workload, distribution, "time", series)] * (timed_calls // SERIES)
        turns += [Planned(workload, distribution, "profile", series)] * protocol.needs_own_work
    for workload, offer in enumerate(timed):
        first, timed_on = offer.distribution(0), {call.distribution for call in turns if call.workload == workload}
        checks += [
            # At the largest scale, so that catching an overflow does not depend on the luck of the draws.
            Planned(workload, WIDEST if first == SHIFTED else first),
            Planned(workload, offer.distribution(1), watched),
            *(Planned(workload, name) for name in (*offer.distributions[2:], *offer.probes) if name not in timed_on),
        ]
    checks += [Planned(workload, timed[0].distribution(0), watched) for workload in range(len(timed), workloads)]
    traces = [Planned(n, offer.distribution(0), "trace") for n, offer in enumerate(timed) if protocol.needs_own_work]
    random.SystemRandom().shuffle(turns)  # or a submission could tell by counting which calls are watched
    return Plan(tuple(checks), tuple(turns), tuple(traces))
