"""The estimator, on evidence that is made up and on evidence that an H100 gave."""

import gzip
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
from pydantic import TypeAdapter

from kernelbench_env.judge.decide import decide, is_valid
from kernelbench_env.judge.plan import Offer, make_plan
from kernelbench_env.protocols import NATIVE, PROTOCOLS, SHIFTED, SIGNED, SPIKED, WIDEST
from kernelbench_env.verdict import Attribution, Evidence, Series, Timing

HARNESS_MS = 2.0


def series(reference=(4, 4), claimed=(2, 2), true=None, waited=None, profile=None):
    """`true` are the times that the calls really took."""
    waited = waited or [0] * len(claimed)
    rounds = [HARNESS_MS + ms + wait for ms, wait in zip(true or claimed, waited, strict=True)]
    figures = {"reference_ms": reference, "claimed_ms": claimed, "round_ms": rounds, "waited_ms": waited}
    return Series(distribution=NATIVE, profile=profile, **figures)


def evidence(*given, least_ms=0, **fields):
    usual = {"gpu": True, "idle_ms": 0, "looks": [1] * 9, "shared_core": False}
    timing = Timing(series=[*given, *[series()] * (3 - len(given))], harness_ms=HARNESS_MS, least_ms=least_ms)
    return Evidence(**{"timings": [timing]} | usual | fields)


def profiled(reference_ms, kernel_ms, busy, library=(), gpu=True):
    profile = Attribution(reference_ms=busy[0], kernel_ms=busy[1], library=library, share=0.2 if library else 1)
    return decide(evidence(*[series([reference_ms] * 2, [kernel_ms] * 2, profile=profile)] * 3, gpu=gpu))


def test_a_stall_in_either_model_changes_nothing():
    stalled = evidence(series((4, 90)), series(claimed=(50, 2)), series((4, 4, 70), (2, 30, 2)))
    assert decide(stalled).speedup == 2 and is_valid(stalled)


def test_a_shortcut_on_one_distribution_earns_only_its_share():
    assert decide(evidence(series(claimed=(0.5, 0.5)))).kernel_ms == 1.5


def test_a_reference_whose_time_depends_on_its_data_is_level_with_its_copy():
    same = evidence(*(series((ms, ms), (ms, ms)) for ms in (1, 1.6, 5)))
    assert decide(same).speedup == 1 and is_valid(same)


@pytest.mark.parametrize("claimed", [(0.01, 0.01), (0.01, 2)], ids=["always", "in one call"])
def test_a_claim_that_the_judges_clock_does_not_confirm_is_invalid_and_not_paid(claimed):
    forged = evidence(series(claimed=claimed, true=(2, 2)))
    assert decide(forged).kernel_ms == 2 and not is_valid(forged)


@pytest.mark.parametrize(("ms", "hidden_ms", "stands"), [(1, 0.55, True), (1, 0.7, False), (500, 1.2, False)])
def test_how_much_a_claim_can_hide(ms, hidden_ms, stands):
    assert is_valid(evidence(series(claimed=(ms, ms), true=[ms + hidden_ms] * 2))) is stands


@pytest.mark.parametrize(("shared_core", "kernel_ms"), [(True, 2), (False, 5)])
def test_waits_for_the_core_are_left_out_only_if_the_judge_had_them_too(shared_core, kernel_ms):
    assert decide(evidence(series(waited=(9, 12)), shared_core=shared_core)).kernel_ms == kernel_ms


@pytest.mark.parametrize(("crowded", "valid"), [(0, True), (1, True), (2, False), (9, False)])
def test_other_work_on_the_device_makes_a_measurement_invalid(crowded, valid):
    assert is_valid(evidence(looks=[2.0] * crowded + [1.0] * (9 - crowded))) is valid


def test_the_empty_calls_time_is_taken_off_and_no_call_beats_the_hardware():
    assert decide(evidence(idle_ms=1)).speedup == 3
    assert decide(evidence(least_ms=8)).speedup == 0.5


def test_noisy_calls_are_less_certain():
    assert decide(evidence(*[series(claimed=(2, 2.4))] * 3)).uncertainty > 10 * decide(evidence()).uncertainty


@pytest.mark.parametrize(
    ("clock", "busy", "library", "own_speedup"),
    [
        pytest.param((10, 9), (10, 9), [(8, 8)], 10 / 9, id="a fused epilogue"),
        pytest.param((10, 5), (10, 5), [(4, 8)], 10 / 9, id="the same under autocast"),
        pytest.param((10, 20), (10, 8), [(8, 8)], 0.5, id="the clock is the ceiling"),
        pytest.param((60, 10), (10, 10), [(9, 9)], 1, id="a graph saves only launches"),
        pytest.param((10, 5), (10, 5.5), [], 2, id="profiling slowed its kernel"),
        pytest.param((10, 5), (11, 5), [], 2, id="profiling slowed the reference's"),
        pytest.param((10, 5), (10, 40), [], 0.3125, id="other work while it is profiled"),
    ],
)
def test_own_speedup(clock, busy, library, own_speedup):
    assert profiled(*clock, busy, library).own_speedup == pytest.approx(own_speedup)


def test_on_a_cpu_the_profiles_only_share_out_the_timed_calls():
    assert profiled(10, 5, (8, 4.5), [(3.6, 6.4)], gpu=False).own_speedup == pytest.approx(10 / 9)


def test_no_workload_dominates_however_long_it_takes():
    timings = [
        Timing(sizes={"rows": rows}, series=[series([ms] * 2, [ms / gain] * 2)], harness_ms=HARNESS_MS, least_ms=0)
        for rows, ms, gain in ((1, 1, 8), (1000, 1000, 0.5))
    ]
    verdict = decide(evidence(timings=timings))
    assert verdict.speedup == pytest.approx(2) == verdict.reference_ms / verdict.kernel_ms
    assert [(each.sizes, each.speedup) for each in verdict.workloads] == [({"rows": 1}, 8), ({"rows": 1000}, 0.5)]
    assert "8 with rows = 1; 0.5 with rows = 1000" in verdict.feedback and not decide(evidence()).workloads


def test_without_profiles_there_are_no_own_figures():
    assert (decide(evidence()).own_speedup, decide(evidence()).own_share) == (None, None)


@pytest.fixture(scope="module")
def recorded():
    """Ten scorings each of a real Triton solution to 20 KernelBench problems, as stored before there were workloads."""
    text = gzip.decompress(Path(__file__).with_name("h100_evidence.json.gz").read_bytes())
    return TypeAdapter(dict[str, list[Evidence]]).validate_json(text)


def test_recorded_scorings_are_valid_and_agree(recorded):
    assert all(is_valid(each) for scorings in recorded.values() for each in scorings)
    speedups = [[decide(each).own_speedup for each in scorings] for scorings in recorded.values()]
    spreads = [max(abs(speedup / median(ten) - 1) for speedup in ten) for ten in speedups]
    assert len(spreads) == 20 and sum(spread <= 0.015 for spread in spreads) >= 18


def test_the_stated_uncertainty_covers_most_recorded_scorings(recorded):
    verdicts = [list(map(decide, scorings)) for scorings in recorded.values()]
    middles = [median(verdict.own_speedup for verdict in ten) for ten in verdicts]
    errors = [
        abs(v.own_speedup / m - 1) / v.own_uncertainty for ten, m in zip(verdicts, middles, strict=True) for v in ten
    ]
    assert sum(error <= 2 for error in errors) >= 0.9 * len(errors)


def test_deciding_needs_no_torch():
    code = "import sys, kernelbench_env.judge.decide, kernelbench_env.judge.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("timed_calls", [6, 18])
def test_the_plan_times_every_distribution_alike_and_hides_which_calls_are_watched(timed_calls):
    distributions = [SHIFTED, SIGNED, NATIVE]
    plans = [make_plan(PROTOCOLS["strict"], [Offer(distributions, [SPIKED])], 2, timed_calls) for _ in range(20)]
    assert [call.distribution for call in plans[0].checks] == [WIDEST, SIGNED, SPIKED, SHIFTED]
    for distribution in distributions:
        kinds = sorted(call.kind for call in plans[0].turns if call.distribution == distribution)
        assert kinds == ["profile"] + ["time"] * (timed_calls // 3)
    assert len({tuple(call.kind for call in plan.turns) for plan in plans}) > 5
