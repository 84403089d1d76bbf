import asyncio
import contextlib
import socket

import psutil
import pytest

from kernelbench_env.errors import HostError
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import DeviceInfo, Status
from tests.scorers.contract import GOOD, PROBLEM, BackEnd, Contract, fresh, kill, settings_for, until
from tests.scorers.ray_cluster import LOOPBACK_ONLY, two_nodes
from tests.support.processes import descendants


@pytest.fixture(scope="module", autouse=True)
def variables():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        from ray._private import ray_constants

        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # in case another test has imported Ray
        yield patch


@pytest.fixture(scope="module")
def cluster(variables):
    import ray

    with two_nodes() as nodes:
        variables.setenv("RAY_ADDRESS", nodes.address)
        yield nodes
        ray.shutdown()


@pytest.fixture(scope="module")
async def back_end(cluster, cache_dir):
    async with open_scorer(settings_for(cache_dir, scorer="ray", build_workers=1, timed_calls=9)) as scorer:
        await until(lambda: set(scorer.device_states().values()) == {"idle"})
        yield BackEnd(scorer, cluster.second_node, cluster.kill_second_node)


async def test_no_cluster_is_a_clear_error(cache_dir, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(HostError, match="Cannot join a Ray cluster"):
            await open_scorer(settings_for(cache_dir, scorer="ray")).__aenter__()


async def test_nodes_of_another_release_are_refused_by_name(cluster, cache_dir, monkeypatch):
    monkeypatch.setattr("kernelbench_env.scorers.ray.ray_scorer.__version__", "0.1.0")
    with pytest.raises(HostError, match=r"and the client 0\.1\.0"):
        await open_scorer(settings_for(cache_dir, scorer="ray", build_workers=1)).__aenter__()


def judges(under=None):
    def is_judge(process):
        return " ".join(process.cmdline()).startswith("ray::JudgeActor") and process.parent().name() == "raylet"

    return descendants(is_judge, under)


async def test_each_node_has_one_judge(back_end):
    assert (len(judges()), len(judges(back_end.host))) == (2, 1)


async def test_timed_calls_reach_the_judges(back_end):
    verdict = await back_end.scorer.score(PROBLEM, GOOD)
    assert sum(len(series.claimed_ms) for series in verdict.evidence.timings[0].series) == 9


class TestRay(Contract):
    """The contract's killed worker is the whole second node."""

    async def test_ray_restarts_the_last_judge_and_the_work_waits_for_it(self, back_end, capsys):
        lost = back_end.scorer.metrics()["requests_resent"]
        kill(judges())
        assert (await back_end.scorer.score(PROBLEM, fresh())).status is Status.CORRECT
        assert back_end.scorer.metrics()["requests_resent"] > lost
        assert capsys.readouterr().out == ""

    async def test_a_lost_nodes_judge_waits_for_a_new_node(self, back_end, cluster):
        with contextlib.suppress(psutil.NoSuchProcess):  # it may be gone already
            cluster.kill_second_node()
        await asyncio.to_thread(cluster.add_second_node)
        await until(lambda: judges(cluster.second_node))
        await until(lambda: set(back_end.scorer.device_states().values()) == {"idle"})
        assert (len(judges()), len(judges(cluster.second_node))) == (2, 1)


class Method:
    def __init__(self, function):
        self.remote = function


class FakeJudge:
    """For what a cluster of like nodes cannot show."""

    def __init__(self, model):
        from kernelbench_env.scorers.ray.actors import Answer, Restarted, Started

        self.model = model
        self.comes_back_as = None

        async def start():
            return Started(
                str(id(self)), "host", DeviceInfo(kind="cuda", name=self.model, language="cuda", memory_bytes=1)
            )

        async def run():
            from ray.exceptions import RayTaskError

            await asyncio.sleep(0)
            if self.comes_back_as:
                self.model, self.comes_back_as = self.comes_back_as, None
                raise RayTaskError("run", "", Restarted())
            return Answer(self.model, {}, self.model)

        self.start, self.run = Method(start), Method(run)


async def test_gpu_models_are_never_mixed_even_after_a_restart():
    from kernelbench_env.scorers.ray.fleet import Fleet

    judges = [FakeJudge("H100 PCIe"), FakeJudge("H100 SXM"), FakeJudge("H100 SXM")]
    fleet = Fleet("judge", judges, 2)
    assert (await fleet.start()).name == "H100 SXM"
    judges[1].comes_back_as = "H100 PCIe"
    results = await asyncio.gather(*(fleet.call(str(n % 3), "run") for n in range(40)))
    assert [model for _, model in results] == ["H100 SXM"] * 40
    assert [member.state for member in fleet.members] == ["out of service", "out of service", "idle"]

    fleet.retire(fleet.members[2], "it is broken.")
    with pytest.raises(HostError, match="No judge is left"):
        await fleet.call("", "run")
    assert fleet.queue_depth == 0
