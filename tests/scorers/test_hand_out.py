"""Who gets which call, with takers that only hold what they are given."""

import asyncio
import random
from collections import Counter

import pytest

from kernelbench_env.engine.judge_pool import STREAK
from kernelbench_env.scorers.hand_out import HandOut, Taker


class Calls:
    """Each is a task, which holds its place until it is cancelled."""

    def __init__(self, takers):
        self.takers = [Taker() for _ in range(takers)]
        self.hand_out = HandOut(lambda: self.takers, most_calls=16, most_keys=2)
        self.open, self.placed = [], []

    async def send(self, keys):
        async def call(key):
            async with self.hand_out.place(key, lambda: None):
                self.placed.append(key)
                await asyncio.Event().wait()

        self.open += [asyncio.create_task(call(key), name=key) for key in keys]
        await settle()

    async def end(self, keys):
        for key in keys:
            task = next(task for task in self.open if task.get_name() == key)
            self.open.remove(task)
            task.cancel()
        await settle()

    @property
    def held(self):
        return ["".join(sorted(taker.calls.elements())) for taker in self.takers]


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.fixture
async def calls(request):
    made = Calls(request.param)
    yield made
    await made.end([task.get_name() for task in made.open])
    assert not any(made.held) and made.hand_out.queue_depth == 0


def takers(count):
    return pytest.mark.parametrize("calls", [count], indirect=True)


@takers(4)
async def test_siblings_are_parted_to_leave_no_taker_idle(calls):
    await calls.send("a" * 8)
    assert calls.held == ["aa"] * 4


@takers(2)
async def test_siblings_that_arrive_mixed_meet_at_busy_takers(calls):
    await calls.send("xy" + "ab" * 8)
    assert calls.held == ["a" * 8 + "x", "b" * 8 + "y"]


@takers(2)
async def test_a_second_batch_goes_to_the_taker_with_less_to_do(calls):
    await calls.send("xy" + "a" * 12)
    assert calls.held == ["a" * 8 + "x", "a" * 4 + "y"]


@takers(1)
async def test_a_whole_batch_is_handed_over_while_the_one_before_runs(calls):
    await calls.send("a" * 8 + "b" * 8 + "cd" * 8)
    await calls.end("a" * 8)
    assert calls.held == ["b" * 8 + "c" * 8]


@takers(1)
async def test_endless_siblings_do_not_starve_another_problem(calls):
    await calls.send("aabbc")
    for key in "ab" * STREAK:
        await calls.send(key)
        await calls.end(key)
    assert STREAK <= calls.placed.index("c") <= STREAK + 4


@takers(3)
async def test_whatever_comes_and_goes_limits_hold_and_nothing_waits_beside_an_idle_taker(calls):
    draw = random.Random(0)
    for _ in range(400):
        await calls.send(draw.choice("abcdefgh") * draw.randrange(9))
        names = [task.get_name() for task in calls.open]
        await calls.end(draw.sample(names, min(len(names), draw.randrange(9))))
        assert all(len(held) <= 16 and len(Counter(held)) <= 2 for held in calls.held)
        assert sum(map(len, calls.held)) + calls.hand_out.queue_depth == len(calls.open)
        assert all(calls.held) or not calls.hand_out.queue_depth
