import asyncio
import os

import psutil
import pytest

from kernelbench_env.engine import devices, judge_pool
from kernelbench_env.errors import HostError
from kernelbench_env.judge.jobs import Assignment, Job
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.scorers.contract import PROBLEM, BackEnd, Contract, fresh, kill, settings_for, until
from tests.support.kernels import make_problem, square_solution


def kill_judges(scorer, *labels):
    kill(psutil.Process(scorer._pool._links[label]._process.pid) for label in labels)


@pytest.fixture(scope="module")
async def back_end(cache_dir):
    """Two cores stand for two GPUs."""
    settings, cores = settings_for(cache_dir), sorted(os.sched_getaffinity(0))
    two = {"first": Assignment(settings, None, cores[0]), "second": Assignment(settings, None, cores[-1])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "assignments", lambda *_: two)
        scorer = await open_scorer(settings).__aenter__()

    def kill_busy_judges():
        kill_judges(scorer, *(label for label, state in scorer.device_states().items() if state == "busy"))

    yield BackEnd(scorer, psutil.Process(), kill_busy_judges)
    await scorer.__aexit__()
    with pytest.raises(HostError, match="closed"):
        await scorer.score(PROBLEM, fresh())


class TestLocal(Contract):
    async def test_a_failing_device_is_taken_out_and_the_last_one_stops_the_run(self, back_end, monkeypatch, caplog):
        scorer = back_end.scorer
        await until(lambda: set(scorer.device_states().values()) == {"idle"})

        async def miscomputed():
            return Job(PROBLEM, "import torch\nclass ModelNew(torch.nn.Identity): pass", (), 60)

        monkeypatch.setattr(scorer._pool, "_canary", miscomputed)
        monkeypatch.setattr(judge_pool, "REVIVALS", 1)
        kill_judges(scorer, "first")
        while scorer.device_states()["first"] != "out of service":
            verdicts = await asyncio.gather(scorer.score(PROBLEM, fresh()), scorer.score(PROBLEM, fresh()))
            assert [verdict.status for verdict in verdicts] == [Status.CORRECT] * 2
        assert scorer.metrics()["devices_in_service"] == 1
        assert "first is out of service" in caplog.text

        kill_judges(scorer, "second")
        with pytest.raises(HostError, match="No scoring device is left"):
            await scorer.score(PROBLEM, fresh())


async def test_unloading_makes_the_judge_load_its_last_problem_again(scorer):
    problem = make_problem("return x * x + 1", init="__import__('time').sleep(0.3)")

    async def loading_seconds(n):
        return (await scorer.score(problem, square_solution(f"x = x * {n} / {n}"))).stage_seconds["reference"]

    await loading_seconds(1)
    await scorer.unload()
    assert await loading_seconds(2) >= 0.3
