"""Which calls a submission gets, as data. Imports no torch.

The plan is fixed before any submission runs. Every call has new inputs and a checked output, whatever else it is for.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kernelbench_env.protocols import SHIFTED, WIDEST, GradingProtocol

SERIES = 3  # of timed calls: one for each distribution, or several for one where the reference refuses the others


@dataclass(frozen=True)
class Planned:
    distribution: str
    kind: Literal["time", "trace", "profile"] = "time"  # only the times of turns are paid
    series: int = 0
    sizes: dict[str, Any] = field(default_factory=dict)  # new values for the problem's top-level names


@dataclass(frozen=True)
class Plan:
    checks: tuple[Planned, ...]
    """Siblings make these side by side. The first loads and tunes their kernels."""
    turns: tuple[Planned, ...]
    """They take turns at these, on a quiet device."""
    last_trace: Planned
    """For those in whose output no trace has yet found a value that torch did not make."""


def make_plan(
    protocol: GradingProtocol,
    distributions: Sequence[str],
    probes: Sequence[str],
    other_sizes: Sequence[dict[str, Any]],
    timed_calls: int,
) -> Plan:
    each = [distributions[series % len(distributions)] for series in range(SERIES)]
    checks = [
        # At the largest scale, so that catching an overflow does not depend on the luck of the draws.
        Planned(WIDEST if each[0] == SHIFTED else each[0]),
        Planned(each[1], "trace" if protocol.needs_own_work else "time"),
        *map(Planned, probes),
        *(Planned(each[0], sizes=sizes) for sizes in other_sizes),
    ]
    turns = [Planned(each[n % SERIES], "time", n % SERIES) for n in range(timed_calls)]
    turns += [Planned(each[series], "profile", series) for series in range(SERIES) if protocol.needs_own_work]
    random.SystemRandom().shuffle(turns)  # or a submission could tell by counting which calls are watched
    return Plan(tuple(checks), tuple(turns), Planned(each[0], "trace"))
