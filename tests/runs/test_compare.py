import csv
import itertools
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kernelbench_env import cli
from kernelbench_env.runs.comparison import compare
from kernelbench_env.runs.evaluation import summarize
from kernelbench_env.runs.results import read_results
from tests.support.recorded import sample, write_run


def evaluated(results, step=0, **fields):
    """`results` has each problem's speedups and statuses."""
    return [
        sample(result, problem=f"1/{n}", rollout=f"{step}-{n}", episode=episode, phase="eval", step=step, **fields)
        for n, own in enumerate(results, start=1)
        for episode, result in enumerate(own)
    ]


@pytest.fixture
def stored(tmp_path):
    def write(name, *passes, **settings):
        done = [summarize(samples, {}, samples[0].step) for samples in passes]
        return write_run(tmp_path / name, itertools.chain(*passes), settings, evaluations=done)

    return write


@pytest.fixture
def compared(capsys):
    def run(a, b, form="json", status=0):
        assert cli.main(["compare", str(a), str(b), "--format", form]) == status
        out, err = capsys.readouterr()
        if form == "json" and not status:
            out = {row["figure"]: row for row in json.loads(out)["differences"]}
        return out, err

    return run


BEFORE = [["wrong", "wrong"]] * 6 + [[0.5, "wrong"]] * 3 + [[2.0, 2.0]]
AFTER = [[2.0, "wrong"]] * 6 + [[2.0, 0.5]] * 3 + [[4.0, "wrong"]]


def test_a_run_does_not_differ_from_itself(stored, compared):
    run = stored("a", evaluated(AFTER))
    rows, err = compared(run, run)
    assert "warning" not in err
    figures = summarize(evaluated(AFTER), {}, 0).metrics
    assert {name: row["a"] for name, row in rows.items()} == pytest.approx({n: e.value for n, e in figures.items()})
    assert {(row["difference"], row["low"], row["high"], row["p_value"]) for row in rows.values()} == {(0, 0, 0, 1)}


def test_the_p_value_is_that_of_trying_every_swap(stored, compared):
    rows, _ = compared(stored("a", evaluated(BEFORE)), stored("b", evaluated(AFTER)))
    gains = np.array([0.5] * 9 + [-0.5])
    exact = np.mean([abs(gains @ signs) >= gains.sum() for signs in itertools.product((1, -1), repeat=10)])
    row = rows["correctness"]
    assert (row["problems"], row["a"], row["b"], row["difference"]) == (10, 0.25, 0.65, 0.4)
    assert row["p_value"] == pytest.approx(exact, rel=0.25)
    assert 0 < row["low"] < 0.4 < row["high"]
    # Speeds are compared only where both have one, and four problems are too few for an interval.
    speed = rows["geomean_speedup"]
    assert (speed["problems"], speed["low"]) == (4, None)
    assert (speed["a"], speed["b"]) == pytest.approx((0.5 ** (1 / 5), 4 ** (1 / 7)))


def test_steps_of_one_run_in_every_format(stored, compared):
    run = stored("trained", evaluated(BEFORE), evaluated(AFTER, step=20))
    rows, _ = compared(f"{run}@0", run)
    table = list(csv.DictReader(compared(f"{run}@0", run, "csv")[0].splitlines()))
    assert {row["figure"]: float(row["p_value"]) for row in table} == {n: row["p_value"] for n, row in rows.items()}
    for form, line in {
        "text": "fast_1 10 0.100 0.500 +0.400 [",
        "markdown": "| fast_1 | 10 | 0.100 | 0.500 | +0.400 | [",
        "latex": r"fast\_1 & 10 & 0.100 & 0.500 & $+$0.400 & [",
    }.items():
        assert line in " ".join(compared(f"{run}@0", f"{run}@20", form)[0].split())
    assert "no evaluation at step 7. It has them at 0, 20." in compared(f"{run}@7", run, status=2)[1]


def test_it_says_what_was_not_alike(stored, compared, tmp_path):
    a = stored("a", evaluated(BEFORE), precision="tf32")
    changed = evaluated([[2.0]], problem_digest="new")
    b = stored("b", changed + evaluated([*AFTER[:8], ["unscored"]])[2:], precision="fp16")
    rows, err = compared(a, b)
    assert rows["correctness"]["problems"] == 7
    for warning in ("B's precision is fp16, and A's is tf32", "Not compared: 1/10, 1/9", "differ: 1/1.", "B has unsc"):
        assert warning in err
    assert "no problem in common" in compared(a, stored("c", changed), status=2)[1]
    assert "not a run folder" in compared(a, tmp_path, status=2)[1]


@pytest.mark.parametrize(("problems", "episodes"), [(10, 8), (50, 1)])
def test_intervals_cover_the_truth_95_times_in_100(stored, problems, episodes):
    """Problems differ widely. B is correct 15 points more often, and 1.3 times as fast, give or take by problem."""
    random, empty, covered, given = np.random.default_rng(1), read_results(stored("a")), Counter(), Counter()
    truth = {"correctness": 0.15, "geomean_speedup": 0.3}
    wrong, right = sample("wrong"), sample(1.0)

    def played(chances, speeds):
        samples = []
        for n, episode in itertools.product(range(problems), range(episodes)):
            verdict = wrong.verdict
            if random.random() < chances[n]:
                verdict = right.verdict.model_copy(update={"speedup": speeds[n] * math.exp(random.normal(0, 0.2))})
            samples.append(wrong.model_copy(update={"problem": str(n), "episode": episode, "verdict": verdict}))
        return replace(empty, samples=samples)

    for _ in range(300):
        chances, speeds = random.uniform(0.1, 0.7, problems), random.lognormal(0, 0.5, problems)
        gains, factors = random.uniform(0, 0.3, problems), random.lognormal(math.log(1.3), 0.2, problems)
        for row in compare(played(chances, speeds), played(chances + gains, speeds * factors), 399).differences:
            if row.figure in truth and row.low is not None:
                given[row.figure] += 1
                covered[row.figure] += row.low <= truth[row.figure] <= row.high
                assert (row.p_value <= 0.05) == (row.low > 0 or row.high < 0)
    for name in truth:
        assert covered[name] / given[name] == pytest.approx(0.95, abs=3 * math.sqrt(0.95 * 0.05 / given[name]))
