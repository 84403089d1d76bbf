"""A drift toward wrappers shows wherever a speedup does."""

import logging

import pytest
from rich.console import Console

from kernelbench_env.cli.terminal import verdict_table
from kernelbench_env.runs.evaluation import evaluation_metrics, summarize
from kernelbench_env.runs.metrics import Tally
from kernelbench_env.runs.monitor import Monitor
from kernelbench_env.runs.records import Outcome
from kernelbench_env.settings import load_config
from tests.support.recorded import sample

WRAPPER = sample(8.0, {"own_speedup": 1, "own_share": 0})
SAMPLES = [WRAPPER, sample(4.0, {"own_speedup": 4, "own_share": 1}, turn=2), sample("wrong", episode=1)]


def tallied(samples):
    tally = Tally()
    for each in samples:
        tally.add_sample(each)
    return tally.sample_metrics()


def evaluated(samples):
    return evaluation_metrics(summarize(samples, {}, 0))


@pytest.mark.parametrize("measure", [tallied, evaluated])
def test_own_figures_are_means_over_the_samples_that_have_them(measure):
    unmeasured = sample(2.0, episode=2)
    figures = measure([*SAMPLES, unmeasured])
    expected = {"geomean_speedup": 4, "geomean_own_speedup": 2, "mean_own_share": 0.5, "fast_1": 0.75}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert not [name for name in measure([unmeasured]) if "own" in name]


def test_an_episode_counts_with_its_best_own_speedup():
    assert evaluated(SAMPLES)["best_of_turns/geomean_own_speedup"] == pytest.approx(4)


def test_the_log_and_the_table_of_verdicts_show_both(caplog):
    monitor = Monitor(load_config(None, {}))
    monitor.add_sample(WRAPPER)
    with caplog.at_level(logging.INFO, "kernelbench_env"):
        monitor.add_group(Outcome(rollout="a", problem="1/19"), [WRAPPER])
        monitor.report(1, {})
    assert "best 8.00x, best own 1.00x" in caplog.text
    assert "geomean_speedup 8, geomean_own_speedup 1, mean_own_share 0" in caplog.text
    with (console := Console(width=80)).capture() as shown:
        console.print(verdict_table("answer", [("a.py", WRAPPER.verdict, 0.1)], 100))
    assert [word for word in shown.get().split() if word.endswith("x")] == ["8.00x", "1.00x"]
