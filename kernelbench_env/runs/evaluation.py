"""A model's results, as pure functions of its samples.

Every figure is a mean over samples, episodes or problems. Unscored samples say nothing about the model, so no mean
holds them. Samples of one problem are alike, so intervals come from drawing whole problems again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from kernelbench_env.runs.metrics import FAST_P
from kernelbench_env.runs.records import Estimate, Evaluation, Sample
from kernelbench_env.verdict import Status, Verdict

Key = TypeVar("Key", bound=Hashable)

_RESAMPLES = 2000


def fast_p(samples: Iterable[Sample], thresholds: Iterable[float]) -> dict[float, float]:
    """By p, the share that is correct with a speedup strictly above it, as in KernelBench. Empty if none was scored."""
    speedups = np.array([sample.verdict.speedup or 0 for sample in _scored(samples)])
    return {p: float(np.mean(speedups > p)) for p in thresholds if speedups.size}


def pass_at_k(attempts: int, correct: int, k: int) -> float:
    """The chance that k of the attempts, drawn without replacement, hold a correct one."""
    return 1 - math.comb(attempts - correct, k) / math.comb(attempts, k)


def of_whole_rollouts(samples: Sequence[Sample], episodes: int) -> list[Sample]:
    """Leaves out the rollouts in which some episode never came to an end. `episodes` is for samples that do not say."""
    ended = Counter(sample.rollout for sample in samples if sample.final)
    return [sample for sample in samples if ended[sample.rollout] == (sample.episodes or episodes)]


def estimates(samples: Iterable[Sample]) -> dict[str, Estimate]:
    """By name: `compile_rate`, `correctness`, `fast_P`, `geomean_speedup`, `geomean_own_speedup`, `mean_own_share`,
    `geomean_worst_workload`, `mean_reward`, `cut_off`, `pass@K` and, where episodes have several turns,
    `best_of_turns/...`. A figure with nothing to average is absent.
    """
    scored = _scored(samples)
    problems = list(observations(scored, len({sample.turn for sample in scored}) > 1).values())
    if not problems:
        return {}
    size = len(problems)
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), _RESAMPLES)
    names = dict.fromkeys(name for problem in sorted(problems, key=len, reverse=True) for name in problem)
    columns = {name: [problem.get(name, []) for problem in problems] for name in names}
    return {
        name: _estimate(column, draws, math.exp if "geomean_" in name else float)
        for name, column in columns.items()
        if any(column)
    }


def observations(samples: Iterable[Sample], several_turns: bool) -> dict[str, dict[str, list[float]]]:
    """By problem, what it adds to the mean of each figure. A geometric mean's are logarithms."""
    by_problem = _split(_scored(samples), lambda sample: sample.problem)
    return {problem: _observations(by_problem[problem], several_turns) for problem in sorted(by_problem)}


def summarize(samples: Iterable[Sample], left_out: Mapping[str, str], step: int) -> Evaluation:
    """`left_out` has the problems without samples, and why."""
    samples = list(samples)
    overall = estimates(samples)
    value = {name: estimate.value for name, estimate in overall.items()}
    levels = _split(samples, lambda sample: "other" if sample.level is None else str(sample.level))
    turns = _split(samples, lambda sample: sample.turn)
    return Evaluation(
        step=step,
        problems=len({*left_out, *(sample.problem for sample in samples)}),
        samples=len(samples),
        statuses=dict(Counter(sample.verdict.status.value for sample in samples).most_common()),
        left_out=dict(left_out),
        correctness=value.get("correctness"),
        fast_p={str(p): value.get(f"fast_{p}") for p in FAST_P},
        mean_reward=value.get("mean_reward"),
        cut_off=value.get("cut_off"),
        metrics=overall,
        by_level={level: estimates(levels[level]) for level in sorted(levels)},
        by_turn={str(turn): estimates(turns[turn]) for turn in sorted(turns)} if len(turns) > 1 else {},
    )


def evaluation_metrics(evaluation: Evaluation) -> dict[str, float]:
    """The overall figures without their intervals, and the counts that they rest on."""
    return {name: estimate.value for name, estimate in evaluation.metrics.items()} | {
        "problems": evaluation.problems,
        "problems_left_out": len(evaluation.left_out),
        "samples": evaluation.samples,
        "unscored": evaluation.statuses.get(Status.UNSCORED, 0),
    }


def _scored(samples: Iterable[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.verdict.status is not Status.UNSCORED]


def _split(samples: Iterable[Sample], key: Callable[[Sample], Key]) -> dict[Key, list[Sample]]:
    parts = defaultdict(list)
    for sample in samples:
        parts[key(sample)].append(sample)
    return parts


def _compiled(verdict: Verdict) -> bool:
    if verdict.status is Status.TIMEOUT:
        return verdict.launched  # else it may have been the build that ran out of time
    return verdict.status not in (Status.NO_CODE, Status.COMPILE_ERROR)


def _of_speedups(speedups: Sequence[float], own: Sequence[float]) -> dict[str, list[float]]:
    """A speedup of 0 stands for a failure, or an own speedup that was not measured."""
    return {
        "correctness": [speedup > 0 for speedup in speedups],
        **{f"fast_{p}": [speedup > p for speedup in speedups] for p in FAST_P},
        "geomean_speedup": [math.log(speedup) for speedup in speedups if speedup > 0],
        "geomean_own_speedup": [math.log(speedup) for speedup in own if speedup > 0],
    }


def _observations(samples: Sequence[Sample], several_turns: bool) -> dict[str, list[float]]:
    episodes = _split(samples, lambda sample: (sample.rollout, sample.episode)).values()
    best = [max(sample.verdict.speedup or 0 for sample in episode) for episode in episodes]
    best_own = [max(sample.verdict.own_speedup or 0 for sample in episode) for episode in episodes]
    verdicts = [sample.verdict for sample in samples]
    correct = sum(speedup > 0 for speedup in best)
    return {
        "compile_rate": [_compiled(verdict) for verdict in verdicts],
        **_of_speedups([v.speedup or 0 for v in verdicts], [v.own_speedup or 0 for v in verdicts]),
        "geomean_worst_workload": [math.log(min(w.speedup for w in v.workloads)) for v in verdicts if v.workloads],
        "mean_own_share": [verdict.own_share for verdict in verdicts if verdict.own_share is not None],
        "mean_reward": [sample.reward for sample in samples if sample.reward is not None],
        "cut_off": [sample.cut_off for sample in samples],
        **{f"pass@{k}": [pass_at_k(len(best), correct, k)] for k in (2**n for n in range(len(best).bit_length()))},
        **{f"best_of_turns/{name}": values for name, values in _of_speedups(best, best_own).items() if several_turns},
    }


def _estimate(column: Sequence[Sequence[float]], draws: np.ndarray, finish: Callable[[float], float]) -> Estimate:
    """`column` has each problem's observations, and each row of `draws` says how often a resample holds each."""
    sums, counts = np.array([math.fsum(values) for values in column]), np.array([len(values) for values in column])
    value = finish(sums.sum() / counts.sum())
    if np.count_nonzero(counts) < 2:
        return Estimate(value=value)
    sizes = draws @ counts
    low, high = np.quantile((draws @ sums)[sizes > 0] / sizes[sizes > 0], [0.025, 0.975])
    return Estimate(value=value, low=finish(low), high=finish(high))
