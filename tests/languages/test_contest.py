"""Choosing a configuration, with lists of times in the device's place."""

import math

import pytest

from kernelbench_env.languages import contest

LOADING_MS = 4.0


def play(*rows):
    """Each row is one configuration's times, of which the last repeats. Gives the winner, and each one's turns."""
    counts = [0] * len(rows)

    def turn(n):
        ms = rows[n][min(counts[n], len(rows[n]) - 1)]
        counts[n] += 1
        return ms + LOADING_MS * (counts[n] == 1), ms

    return contest.winner([lambda n=n: turn(n) for n in range(len(rows))], lambda: None), counts


@pytest.mark.parametrize(
    ("rows", "winner", "turns"),
    [
        ([[9], [3], [3.1]], 1, [2, 3, 3]),
        ([[3.001], [3], [50]], 1, [3, 3, 2]),
        ([[900], [300], [301], [700]], 1, [2, 1, 1, 1]),
        ([[math.inf], [3]], 1, [2, 2]),
        ([[math.inf], [math.inf]], 0, [3, 3]),
    ],
)
def test_on_a_quiet_device_two_rounds_decide_and_a_third_if_it_is_close(rows, winner, turns):
    assert play(*rows) == (winner, turns)


@pytest.mark.parametrize(
    ("fast", "slow"),
    [
        ([40, 2.4], [2.5]),  # a stall in either turn
        ([2.4, 40, 2.4], [2.5]),
        ([2.6, 2.6, 2.4], [2.7, 2.5]),  # other work, which ends in the middle of a round
        ([13, 1.55, 1.45], [4.3, 1.51]),  # a slow first turn in both of the first rounds
        ([2.4], [0.5, 2.5]),  # an estimate that is too low
    ],
)
def test_the_faster_one_wins_though_it_is_behind_in_a_round(fast, slow):
    assert play(fast, slow)[0] == 0
    assert play(slow, fast)[0] == 1


def test_one_that_is_out_takes_no_more_turns_and_the_rounds_are_limited():
    winner, counts = play([3, 4] * 9, [4, 2.9] * 9, [50])
    assert (winner, counts) == (1, [contest.MOST_ROUNDS, contest.MOST_ROUNDS, 2])


def test_tritons_autotuner_launches_the_winner_of_a_quiet_round_for_each_key(monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.runtime import Autotuner

    launched = []

    def kernel(size, block: int):
        """Stands in for a jitted function."""

    def run(size, *, block, **_):
        if block == 512:
            raise triton.OutOfResources(2, 1, "shared memory")
        launched.append((size, block))

    def timed(launch):
        launch()
        size, block = launched[-1]
        return (2.0 + abs(size - block) / 10,) * 2

    for name in ("prune_configs", "_bench", "do_bench"):
        monkeypatch.setattr(Autotuner, name, vars(Autotuner)[name])
    monkeypatch.setattr(contest, "_timed", timed)
    contest.replace_tuning(lambda: launched.append("quiet"))
    kernel.run = run
    configs = [triton.Config({"block": block}) for block in (512, 32, 64, 64)]
    tuner = Autotuner(kernel, ["size", "block"], configs, ["size"], None, None)
    for size, best in ((70, 64), (20, 32)):
        launched.clear()
        tuner.run(size)
        assert launched == [(size, 32), (size, 64), "quiet", (size, 32), (size, 64), (size, best)]
