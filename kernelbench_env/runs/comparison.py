"""How two runs' results differ, over the problems that they share.

Problems differ from each other far more than two models do, so each is compared with itself. The test is a paired
randomization test: if the runs were alike, swapping their results on any subset of the problems would change nothing.
Swapping a subset shrinks the difference exactly when the subset's own difference has the same sign, so the differences
of random subsets give both the p-value and the interval that agrees with it (Hartigan's typical values, 1969).
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from pydantic import Field

from kernelbench_env.rewards import RewardSettings
from kernelbench_env.runs.evaluation import observations
from kernelbench_env.runs.problems import listed
from kernelbench_env.runs.results import Results
from kernelbench_env.runs.state import GRADING_SETTINGS
from kernelbench_env.verdict import Record, Status

_SUBSETS = 9999
_SUBSETS_AT_ONCE = 500  # a corpus has tens of thousands of problems
_ROUNDING = 12  # decimals, so that a sum's rounding error is no difference

Column = Sequence[Sequence[float]]
"""Each problem's observations of one figure."""


class Difference(Record):
    """One figure, over the shared problems for which both runs have it."""

    figure: str
    problems: int
    a: float
    b: float
    difference: float = Field(description="B less A.")
    low: float | None = Field(description="Of its 95% interval, which takes at least six problems.")
    high: float | None
    p_value: float = Field(description="Two-sided, and not corrected for the number of figures.")


class Comparison(Record):
    problems: int = Field(description="Those that have scored samples in both runs, and the same source.")
    differences: list[Difference]
    warnings: list[str]


def compare(a: Results, b: Results, subsets: int = _SUBSETS) -> Comparison:
    several_turns = any(sample.turn > 1 for run in (a, b) for sample in run.samples)
    ours, theirs = (observations(run.samples, several_turns) for run in (a, b))
    both = ours.keys() & theirs.keys()
    sources = _sources(a), _sources(b)
    changed = {problem for problem in both if sources[0][problem] != sources[1][problem]}
    shared = sorted(both - changed)

    differences = []
    for name in dict.fromkeys(name for each in sorted(ours.values(), key=len, reverse=True) for name in each):
        if having := [problem for problem in shared if ours[problem].get(name) and theirs[problem].get(name)]:
            columns = [ours[problem][name] for problem in having], [theirs[problem][name] for problem in having]
            differences.append(_difference(name, *columns, subsets))

    warnings = list(_unlike(a, b))
    if (everything := ours.keys() | theirs.keys()) != both:
        alone = listed(sorted(everything - both))
        warnings.append(f"A and B share {len(both)} of {len(everything)} problems. Not compared: {alone}.")
    if changed:
        warnings.append(f"Not compared, since their source or sizes differ: {listed(sorted(changed))}.")
    return Comparison(problems=len(shared), differences=differences, warnings=warnings)


def _sources(run: Results) -> dict[str, object]:
    return {sample.problem: (sample.problem_digest, sample.problem_sizes) for sample in run.samples}


def _unlike(a: Results, b: Results) -> Iterator[str]:
    first, second = (
        run.state.graded_under | {"device": run.state.device, "version": run.state.version} for run in (a, b)
    )
    played = ("max_turns", "tools", "max_tool_calls")
    for key in ("device", "version", *GRADING_SETTINGS, *played, *RewardSettings.model_fields):
        if key in first and key in second and first[key] != second[key]:  # an earlier release did not store them all
            yield f"B's {key} is {second[key]}, and A's is {first[key]}."
    if len({sample.phase for run in (a, b) for sample in run.samples}) > 1:
        yield f"A gives {a.description}, and B {b.description}."
    for letter, run in (("A", a), ("B", b)):
        if unscored := sum(sample.verdict.status is Status.UNSCORED for sample in run.samples):
            yield f"{letter} has unscored samples, which no figure counts: {unscored}."


def _difference(name: str, first: Column, second: Column, subsets: int) -> Difference:
    finish: Callable[[np.ndarray], np.ndarray] = np.exp if "geomean_" in name else np.asarray
    # By problem: the sums of A and B, and then their counts.
    totals = np.array([[math.fsum(a), math.fsum(b), len(a), len(b)] for a, b in zip(first, second, strict=True)])

    def means(parts: np.ndarray) -> np.ndarray:
        return finish(parts[..., :2] / parts[..., 2:])

    random = np.random.default_rng(0)
    blocks = (min(_SUBSETS_AT_ONCE, subsets - done) for done in range(0, subsets, _SUBSETS_AT_ONCE))
    drawn = np.concatenate([(random.random((block, len(totals))) < 0.5) @ totals for block in blocks])
    found = np.sort(np.diff(means(drawn[drawn[:, 2] > 0]))[:, 0].round(_ROUNDING))
    # The empty subset swaps nothing. It stands for what was observed, and counts against both signs.
    observed = 1 + subsets - len(found)
    against = min(np.sum(found <= 0), np.sum(found >= 0))
    tail = (subsets + 1) // 40 - observed
    a, b = means(totals.sum(axis=0))
    return Difference(
        figure=name,
        problems=len(totals),
        a=a,
        b=b,
        difference=round(b - a, _ROUNDING) + 0.0,
        low=found[tail] + 0.0 if tail >= 0 else None,
        high=found[-1 - tail] + 0.0 if tail >= 0 else None,
        p_value=min(1, 2 * (observed + against) / (subsets + 1)),
    )
