import pytest

from kernelbench_env.judge.schedule import enough
from kernelbench_env.judge.timing import Pair, Rehearsal, settle

REHEARSAL = Rehearsal(idle_ms=0.01, harness_ms=2.0, alone_ms=4.01)


def pairs(claimed, spent=None, reference=4.01, distributions="abc", cycles=3):
    return [Pair(name, reference, claimed, 2.0 + (spent or claimed)) for name in distributions * cycles]


def test_the_harness_is_left_out_of_both_sides():
    timing = settle(pairs(2.01), REHEARSAL, 0)
    assert (timing.reference_ms, timing.kernel_ms) == pytest.approx((4, 2))


def test_a_claim_that_the_judge_did_not_see_is_replaced_by_what_it_saw():
    assert settle(pairs(0.02, spent=3.01), REHEARSAL, 0).kernel_ms == pytest.approx(3)


def test_a_noisy_round_does_not_overrule_an_honest_claim():
    assert settle(pairs(2.01) + pairs(2.01, spent=9), REHEARSAL, 0).kernel_ms == pytest.approx(2)


def test_a_claim_within_the_slack_is_held_to_the_least_possible_time():
    assert settle(pairs(0.0, spent=0.2), REHEARSAL, 0.05).kernel_ms == 0.05


def test_a_shortcut_on_two_distributions_earns_only_their_share():
    mixed = pairs(0.01, distributions="ab") + pairs(6.01, distributions="c")
    assert settle(mixed, REHEARSAL, 0).kernel_ms == pytest.approx(2)


def test_a_reference_slowed_by_the_submission_counts_at_its_time_alone():
    assert settle(pairs(2.01, reference=8), REHEARSAL, 0).reference_ms == pytest.approx(4)


def test_calls_are_averaged_and_stalls_in_under_half_of_them_are_ignored():
    calls = pairs(1.91, cycles=2) + pairs(2.01, cycles=3) + pairs(2.21, cycles=1)
    assert settle(calls + pairs(5.01, cycles=4), REHEARSAL, 0).kernel_ms == pytest.approx(2)
    assert settle(calls + pairs(5.01, cycles=7), REHEARSAL, 0).kernel_ms == pytest.approx(5)


def test_both_times_come_from_the_same_side_of_a_slow_spell():
    quiet, slowed, at_its_start = pairs(2.01, cycles=4), pairs(4.01, reference=8.01, cycles=4), pairs(4.01, cycles=1)
    timing = settle(quiet + at_its_start + slowed, REHEARSAL._replace(alone_ms=8), 0)
    assert timing.reference_ms / timing.kernel_ms == pytest.approx(2)


@pytest.mark.parametrize("times", [[(4, 2), (8, 2), (4, 4)], [(4, 2), (5.1, 2), (4, 20)], [(4, 2), (40, 2), (4, 20)]])
def test_a_stall_on_one_side_does_not_bring_in_one_on_the_other(times):
    calls = [
        pair for reference, claimed in times for pair in pairs(claimed + 0.01, reference=reference + 0.01, cycles=1)
    ]
    timing = settle(calls, REHEARSAL, 0)
    assert (timing.reference_ms, timing.kernel_ms) == pytest.approx((4, 2))


def test_a_spell_that_slows_both_models_alike_is_no_stall():
    assert enough(pairs(2, cycles=1) + pairs(4, reference=8, cycles=2), 0.7, REHEARSAL)
    assert not enough(pairs(2, cycles=1) + pairs(20, reference=8, cycles=2), 0.7, REHEARSAL)


def test_timing_goes_on_while_most_calls_of_one_distribution_stalled():
    stalled = (
        pairs(2, distributions="ab") + pairs(2, distributions="c", cycles=1) + pairs(20, distributions="c", cycles=2)
    )
    assert not enough(stalled, 0.7, REHEARSAL)
    assert enough(stalled + pairs(2, cycles=2), 0.7, REHEARSAL)
    assert enough(stalled, 5, REHEARSAL)


def test_two_calls_of_each_distribution_do_if_they_agree_and_are_confirmed():
    assert enough(pairs(2, cycles=2), 0.2, REHEARSAL)
    assert not enough(pairs(2, cycles=1) + pairs(2.02, cycles=1), 5, REHEARSAL)
    assert not enough(pairs(2, cycles=1) + pairs(2, reference=4.1, cycles=1), 5, REHEARSAL)
    assert not enough(pairs(2, spent=5, cycles=2), 0.2, REHEARSAL)


def test_timing_goes_on_only_while_it_can_matter():
    noisy = pairs(2.0, cycles=1) + pairs(2.2, cycles=1) + pairs(2.4, cycles=1)
    assert enough(pairs(400, cycles=1), 1.2, REHEARSAL)
    assert not enough(pairs(2, cycles=1), 0.2, REHEARSAL)
    assert enough(pairs(2), 0.2, REHEARSAL)
    assert not enough(pairs(2, spent=5), 0.2, REHEARSAL, budget=0.1)
    assert not enough(noisy, 0.2, REHEARSAL)
    assert enough(noisy, 5, REHEARSAL)
    assert not enough(noisy, 5, REHEARSAL, budget=6)
    assert settle(noisy, REHEARSAL, 0).uncertainty > 10 * settle(pairs(2), REHEARSAL, 0).uncertainty
