"""OpenEnv's routes share the service's queue."""

import asyncio

import aiohttp
import pytest

from kernelbench_env.scorers.service import queue
from kernelbench_env.settings import load_config
from tests.scorers.contract import until
from tests.scorers.test_service_rules import BODY, JSON, complaints, serving
from tests.support.fake_scorer import FakeScorer

core = pytest.importorskip("openenv.core")


def served(scorer, **options):
    from kernelbench_env.integrations.openenv import mount

    config = load_config(None, {"env.problems": "starter/relu", "env.eval_fraction": "0"})
    return serving(scorer, add_routes=lambda app: mount(app, scorer, config), **options)


def client(http):
    return core.GenericEnvClient(base_url=f"{http.base_url}/openenv")


async def test_steps_take_places_are_counted_and_stop_when_their_client_leaves(caplog):
    scorer = FakeScorer()
    async with served(scorer, max_queue=1) as http, client(http) as patient:
        await patient.reset()
        async with client(http) as leaving:
            await leaving.reset()
            hanging = asyncio.ensure_future(leaving.step({"completion": "hang"}))
            await until(lambda: scorer.scoring)
            with pytest.raises(RuntimeError, match="queue is full"):
                await patient.step({"completion": "wrong"})
            for route in ("/score", "/openenv/reset"):
                assert (await http.post(route, json=BODY)).status_code == 429
            hanging.cancel()
            await asyncio.wait([hanging])
        while "open_requests 0.0" not in (await http.get("/metrics")).text:
            await asyncio.sleep(0.01)
        assert not scorer.scoring
        assert (await patient.step({"completion": "wrong"})).done  # the refused step cost it no turn
        assert (await http.post("/openenv/reset", json={})).status_code == 200
        counts = (await http.get("/metrics")).text
    for count in ('verdicts_total{status="wrong"} 1.0', "turned_away_total 3.0", "abandoned_total 1.0"):
        assert count in counts
    assert not complaints(caplog)


@pytest.mark.parametrize("too_many", [False, True])
async def test_unread_messages_keep_no_work_alive(too_many, caplog):
    scorer = FakeScorer()
    async with served(scorer) as http, aiohttp.ClientSession() as session, asyncio.timeout(60):
        async with session.ws_connect(f"{http.base_url}/openenv/ws") as socket:
            await socket.send_json({"type": "reset"})
            await socket.receive()
            await socket.send_json({"type": "step", "data": {"completion": "hang"}})
            await until(lambda: scorer.scoring)
            for _ in range(queue.MAX_UNREAD_MESSAGES + too_many):
                await socket.send_json({"type": "state"})
            if too_many:
                assert (await socket.receive()).extra == "Too many messages are waiting."
        while "open_requests 0.0" not in (await http.get("/metrics")).text:
            await asyncio.sleep(0.01)
        assert not scorer.scoring
    assert not complaints(caplog)


async def test_no_request_opens_a_session_that_outlives_it():
    async with served(FakeScorer()) as http:
        create = {"jsonrpc": "2.0", "id": 1, "method": "openenv/session/create"}
        assert (await http.post("/openenv/mcp", json=create)).status_code == 404
        for route in ("health", "metadata", "schema", "state", "openapi.json"):
            assert (await http.get(f"/openenv/{route}")).status_code == 200


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        ("reset", '{"seed": NaN}', "not valid"),
        ("reset", '{"seed": 1e999}', "not valid"),
        ("reset", '{"problem": "\\ud800"}', "not valid"),
        ("reset", '{"self": 1}', "reset takes"),
        ("step", '{"action": {"completion": "wrong"}, "self": 1}', "WebSocket"),
        ("step", '{"action": {"type": []}}', "WebSocket"),
    ],
)
async def test_a_bad_body_is_refused_clearly(route, body, reason, caplog):
    async with served(FakeScorer()) as http:
        reply = await http.post(f"/openenv/{route}", content=body, headers=JSON)
    assert reply.status_code == 422 and reason in reply.json()["detail"]
    assert not complaints(caplog)
