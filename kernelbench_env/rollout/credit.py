"""From the rewards of single verdicts to the scores of a whole rollout. Pure functions."""

import math
import statistics
from collections.abc import Sequence

from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Verdict

_TIMINGS = ("speedup", "kernel_ms", "reference_ms", "limit_ms")


def tie_speeds(verdicts: Sequence[Verdict], standard_errors: float = 2.0) -> list[Verdict]:
    """The verdicts to one problem, where those that the timer cannot tell apart share their mean timings.

    Trainers divide by a group's spread, so the least noise between equal kernels would become a full advantage. Each
    kernel is compared with the next faster one: any cut through a run of near neighbours would bring the noise back.
    """
    timed = sorted((verdict.speedup, index) for index, verdict in enumerate(verdicts) if verdict.speedup)
    ties: list[list[int]] = []
    for _, index in timed:
        if ties and _alike(verdicts[ties[-1][-1]], verdicts[index], standard_errors):
            ties[-1].append(index)
        else:
            ties.append([index])

    tied = list(verdicts)
    for members in ties:
        columns = {name: [getattr(verdicts[index], name) for index in members] for name in _TIMINGS}
        means = {name: statistics.geometric_mean(c) for name, c in columns.items() if all(c) and len(set(c)) > 1}
        for index in members:
            tied[index] = verdicts[index].model_copy(update=means)
    return tied


def credits(episodes: Sequence[Sequence[float | None]], settings: EnvSettings) -> list[list[float | None]]:
    """Each turn's credit, from each episode's rewards by turn. A turn without a reward gets none."""
    if settings.turn_credit == "best":
        return [[r if r is None else max(x for x in rewards if x is not None) for r in rewards] for rewards in episodes]

    # An unscored turn stands in with its siblings' mean, so that our failure costs the turns before it nothing.
    turns = range(max(map(len, episodes)))
    known = [[r for rewards in episodes for r in rewards[turn : turn + 1] if r is not None] for turn in turns]
    typical = [statistics.mean(rewards) if rewards else 0.0 for rewards in known]

    def discounted(rewards: Sequence[float | None]) -> list[float | None]:
        total, credited = 0.0, list(rewards)
        for turn, reward in reversed(list(enumerate(rewards))):
            total = (typical[turn] if reward is None else reward) + settings.turn_discount * total
            credited[turn] = None if reward is None else total
        return credited

    return [discounted(rewards) for rewards in episodes]


def _alike(slower: Verdict, faster: Verdict, standard_errors: float) -> bool:
    assert slower.speedup and faster.speedup
    gap = math.log(faster.speedup) - math.log(slower.speedup)
    return gap <= standard_errors * math.hypot(slower.uncertainty or 0, faster.uncertainty or 0)
