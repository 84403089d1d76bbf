"""Modal's client and worker, joined directly: one fake scorer for each container."""

import asyncio
import contextlib
import random
import zlib
from collections import Counter, defaultdict

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import open_scorer, remote, wire
from kernelbench_env.scorers.modal import deployment, lanes, modal_scorer, worker
from kernelbench_env.verdict import MAX_FEEDBACK_CHARS, Attribution, Evidence, Hotspot, Series, Status, Timing, Verdict
from tests.scorers.contract import PROBLEM, fresh, until
from tests.support.fake_scorer import FakeScorer


class Container(FakeScorer):
    def __init__(self):
        super().__init__()
        self.started, self.working, self.problems = asyncio.Event(), asyncio.Event(), Counter()
        self.started.set()

    async def score(self, problem, completion, depth="grade"):
        self.problems[problem.id] += 1
        await self.working.wait()
        return Verdict(status=Status.WRONG)


@pytest.fixture
async def modal(monkeypatch):
    """The scorer, and the containers by lane."""
    containers = defaultdict(Container)

    async def call(_, lane, payload):
        await containers[lane].started.wait()
        inside = worker.Worker()
        inside._scorer, inside._settings = containers[lane], settings
        return await inside.answer(payload)

    monkeypatch.setenv("MODAL_ALLOW_PICKLE", "0")
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(modal_scorer.modal.Cls, "from_name", lambda *_: lambda settings, lane=0: lane)
    monkeypatch.setattr(modal_scorer.ModalScorer, "_call", call)
    settings = ScoringSettings(scorer="modal", devices="cpu", max_devices=3)
    async with open_scorer(settings) as scorer:
        yield scorer, containers


def groups(scorer, count):
    problems = [PROBLEM.model_copy(update={"id": str(n), "source": f"{PROBLEM.source}#{n}"}) for n in range(count)]
    return asyncio.gather(*(scorer.score(problem, fresh()) for problem in problems for _ in range(8)))


def taken(containers):
    return sum(container.problems.total() for container in containers.values())


async def finish(containers, scoring):
    for container in containers.values():
        container.working.set()
    assert {verdict.status for verdict in await scoring} == {Status.WRONG}


@pytest.mark.parametrize(("count", "started"), [(2, 1), (3, 2), (12, 3)])
async def test_containers_follow_the_load_up_to_max_devices(modal, count, started):
    scorer, containers = modal
    scoring = groups(scorer, count)
    await until(lambda: taken(containers) == 8 * count and len(containers) >= started)
    await finish(containers, scoring)
    assert (len(containers), taken(containers)) == (started, 8 * count)


async def test_work_waits_for_whichever_container_is_ready_and_goes_there_in_groups(modal):
    scorer, containers = modal
    for lane in (1, 2):
        containers[lane].started.clear()
    scoring = groups(scorer, 8)
    await until(lambda: scorer.metrics()["queue_depth"] == 64 - deployment.MAX_INPUTS)
    containers[2].started.set()
    await until(lambda: taken(containers) == 64)
    await finish(containers, scoring)
    assert not containers[1].problems
    assert sum(len(container.problems) for container in containers.values()) <= 12  # scattered, it would be 16


async def test_containers_that_are_no_longer_needed_get_nothing(modal, monkeypatch):
    scorer, containers = modal
    scoring = groups(scorer, 12)
    await until(lambda: taken(containers) == 96)
    await finish(containers, scoring)
    for lane in scorer._lanes._lanes:
        lane.needed_at -= lanes.LULL_SECONDS
    before = containers[0].problems.total()
    await groups(scorer, 2)
    assert containers[0].problems.total() == before + 16


async def test_a_container_with_another_gpu_gets_no_work(modal):
    scorer, containers = modal
    containers[1].device = FakeScorer.device.model_copy(update={"name": "Another"})
    scoring = groups(scorer, 8)
    await until(lambda: taken(containers) == 64)
    await finish(containers, scoring)
    assert not containers[1].problems


async def test_cancelled_calls_give_up_their_places(modal):
    scorer, containers = modal
    scoring = groups(scorer, 14)
    await until(lambda: taken(containers) == 96 and scorer.metrics()["queue_depth"] == 16)
    scoring.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await scoring
    await until(lambda: not scorer.metrics()["in_flight"])
    assert scorer.metrics()["queue_depth"] == 0
    await finish(containers, groups(scorer, 1))


@pytest.mark.parametrize(("letters", "whole"), [(range(32, 127), True), (range(0x10000, 0x110000), False)])
async def test_the_largest_reply_fits_a_spawned_call_with_all_its_evidence(letters, whole):
    draw, calls = random.Random(0), ScoringSettings.model_json_schema()["properties"]["timed_calls"]["maximum"]

    def figures(count):
        return [10 ** draw.uniform(-9, 5) for _ in range(count)]

    def text(chars):
        return "".join(map(chr, draw.choices(letters, k=chars)))

    def series():
        profile = Attribution(reference_ms=1, kernel_ms=1, share=1, library=[figures(2) for _ in range(3)])
        columns = {name: figures(calls // 3) for name in ("reference_ms", "claimed_ms", "round_ms", "waited_ms")}
        return Series(distribution=text(20), profile=profile, **columns)

    fixed = {"gpu": True, "idle_ms": 1, "shared_core": False}
    timing = Timing(series=[series() for _ in range(3)], harness_ms=1, least_ms=1)
    evidence = Evidence(timings=[timing], looks=figures(calls + 3), **fixed)
    spots = {key: [Hotspot(name=text(80), share=x) for x in figures(8)] for key in ("hotspots", "left_to_torch")}
    times = dict(zip(("speedup", "kernel_ms", "reference_ms", "own_speedup"), figures(4), strict=True))
    verdict = Verdict(status=Status.CORRECT, feedback=text(MAX_FEEDBACK_CHARS), evidence=evidence, **spots, **times)
    reply = await wire.answer(FakeScorer(), ScoringSettings(), wire.Request())
    metrics = {f"metric_{n}": value for n, value in enumerate(figures(30))}
    packed = worker._inline(reply.model_copy(update={"verdict": verdict, "metrics": metrics}))
    read = wire.read_reply(zlib.decompress(packed)).verdict
    assert len(packed) <= deployment.MAX_SPAWN_BYTES
    assert (read.evidence, read.speedup, read == verdict) == (evidence, verdict.speedup, whole)
