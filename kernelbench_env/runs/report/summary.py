"""The figures behind the charts and the table of problems."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from kernelbench_env.runs.evaluation import estimates, fast_p
from kernelbench_env.runs.metrics import Tally
from kernelbench_env.runs.records import Sample
from kernelbench_env.verdict import Status

_TIMELINE_POINTS = 60
_LEAST_PER_POINT = 16
_CURVE = [step / 20 for step in range(41)] + [step / 5 for step in range(11, 21)]
_OCTAVES = 4
_BINS_PER_OCTAVE = 4


def overview(samples: Sequence[Sample]) -> dict[str, Any]:
    problems, turns = defaultdict(list), defaultdict(list)
    for sample in samples:
        problems[sample.problem].append(sample)
        turns[sample.turn].append(sample)
    figures, estimated = _figures(samples), estimates(samples)
    return {
        "figures": figures
        | {name: estimate.value for name, estimate in estimated.items()}
        | {"problems": len(problems)},
        "intervals": {name: (e.low, e.high) for name, e in estimated.items() if e.low is not None},
        "statuses": figures["statuses"],
        "timeline": _timeline(samples),
        "fast_p": [(p, fast_p(samples, p)) for p in _CURVE],
        "speedups": _histogram(samples),
        "stages": _stages(samples),
        "turns": [{"turn": turn, **_figures(turns[turn])} for turn in sorted(turns)],
        "problems": [{"id": problem, **_figures(own)} for problem, own in problems.items()],
    }


def _figures(samples: Sequence[Sample]) -> dict[str, Any]:
    tally = Tally()
    for sample in samples:
        tally.add_sample(sample)
    metrics = tally.sample_metrics()
    return {
        **{name: metrics.get(name) for name in ("samples", "mean_reward", "correctness", "fast_1")},
        "unscored": tally.statuses[Status.UNSCORED],
        "best_speedup": max((sample.verdict.speedup for sample in samples if sample.verdict.speedup), default=None),
        "statuses": dict(tally.statuses.most_common()),
    }


def _timeline(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Stretches of equal length, so that every point is as noisy as the next."""
    total = len(samples)
    points = min(total, max(2, min(_TIMELINE_POINTS, total // _LEAST_PER_POINT)))
    spans = [(total * point // points, total * (point + 1) // points) for point in range(points)]
    return [{"end": end, "step": samples[end - 1].step, **_figures(samples[start:end])} for start, end in spans]


def _histogram(samples: Sequence[Sample]) -> list[tuple[float, int]]:
    """Each bin's lower edge as a power of two, and its count. The outer bins take all that lies beyond them."""
    reach = _OCTAVES * _BINS_PER_OCTAVE
    counts = Counter(
        max(-reach, min(reach - 1, math.floor(math.log2(sample.verdict.speedup) * _BINS_PER_OCTAVE)))
        for sample in samples
        if sample.verdict.speedup
    )
    return [(index / _BINS_PER_OCTAVE, counts[index]) for index in range(-reach, reach)]


def _stages(samples: Sequence[Sample]) -> dict[str, float]:
    means: defaultdict[str, float] = defaultdict(float)
    for sample in samples:
        for stage, seconds in sample.verdict.stage_seconds.items():
            means[stage] += seconds / len(samples)
    return means
