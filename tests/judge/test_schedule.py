"""Timing in several runners."""

import random
import uuid

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge.schedule import Schedule, Stint
from kernelbench_env.judge.timing import Pair, uncertainty
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.support.kernels import square_solution


def draw(count, scatter, kernel_ms=2.0):
    noise = random.Random(count)
    return [Pair("abc"[n % 3], 4.0, kernel_ms * noise.gauss(1, scatter), 0.0) for n in range(count)]


def follow(scatter, kind="cuda", run_seconds=60, start=0.3, kernel_ms=2.0):
    """The finished schedule and its seconds, at 100 pairs a second."""
    schedule, total = Schedule(kind, run_seconds, start), 0.0
    while not schedule.pairs or schedule.goes_on:
        timed = schedule.stint_seconds
        seconds = timed + (start if schedule.pairs and schedule.changes_runners else 0)
        schedule.record(Stint(draw(round(100 * timed), scatter, kernel_ms), timed), seconds)
        total += seconds
    return schedule, total


def test_noisier_times_get_more_runners_until_they_are_certain_enough():
    schedules = [follow(scatter)[0] for scatter in (0.003, 0.015, 0.025)]
    steady, uneven, noisy = (schedule.runners for schedule in schedules)
    assert 1 == steady < uneven < noisy
    assert all(uncertainty(each.pairs, each.runners) <= 0.003 for each in schedules)


@pytest.mark.parametrize(("run_seconds", "limit"), [(600, 8), (20, 5)])
def test_hopeless_noise_ends_within_the_budget_and_a_quarter_of_the_deadline(run_seconds, limit):
    assert limit - 1 < follow(0.2, run_seconds=run_seconds)[1] <= limit


@pytest.mark.parametrize("case", [{"kind": "cpu"}, {"kernel_ms": 100.0}])
def test_one_stint_does_for_the_cpu_device_and_for_a_slow_kernel(case):
    assert len(follow(0.05, **case)[0].pairs) == 60


def test_a_submission_that_is_slow_to_start_gets_more_calls_in_the_same_runner():
    schedule, _ = follow(0.03, start=10)
    assert schedule.runners == 1
    assert len(schedule.pairs) > 200


def test_a_stint_lasts_as_long_as_the_change_of_runner():
    assert follow(0.2, start=1.5)[0].stint_seconds == pytest.approx(1.5)


# The judge builds the reference, which is this test's way of asking it for three runners on the CPU device.
# Its last input counts the runners that have loaded the submission so far.
COUNTING = """import psutil, torch
runners = set()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        from kernelbench_env.judge import schedule
        schedule.SECONDS["cpu"] = 1000
        schedule.Schedule.goes_on = property(lambda self: self.runners < 3)
        self.calls = 0

    def forward(self, x, runner):
        self.calls += 1
        return x * x + 1 if self.calls % 2 else 4 * x * x + 1

def get_inputs():
    runners.update(p.pid for p in psutil.Process().parent().children(recursive=True) if is_runner(p))
    return [torch.rand(64, 64), len(runners)]

def is_runner(process):
    try:
        return process.name() == "counted"
    except psutil.Error:
        return False

def get_init_inputs():
    return []
"""


@pytest.fixture(scope="module")
async def own_scorer(cache_dir):
    async with open_scorer(ScoringSettings(devices="cpu", run_timeout=600, cache_dir=cache_dir)) as entered:
        yield entered


@pytest.mark.parametrize(
    ("runner", "fault", "status"),
    [
        (4, "raise ValueError", Status.CORRECT),
        (3, "raise ValueError", Status.RUNTIME_ERROR),
        (3, "x = x + 1", Status.WRONG),
        (2, "return x * x + 1", Status.NO_KERNEL),
    ],
)
async def test_each_runner_starts_from_a_new_model_and_is_checked(own_scorer, runner, fault, status):
    body = f"calls.append(0)\nx = x if len(calls) % 2 else 2 * x\nif runner == {runner}: {fault}"
    code = square_solution(body).replace("forward(self, x)", "forward(self, x, runner)")
    code += "calls = []\nimport ctypes; ctypes.CDLL(None).prctl(15, b'counted', 0, 0, 0)\n"
    problem = Problem(id="counting", name="counting", source=f"{COUNTING}# {uuid.uuid4()}\n")
    verdict = await own_scorer.score(problem, code)
    assert (verdict.status, verdict.launched) == (status, True), verdict.feedback
