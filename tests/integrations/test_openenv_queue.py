"""OpenEnv's routes share the service's queue."""

import asyncio
import logging

import pytest

from kernelbench_env.settings import load_config
from tests.scorers.contract import until
from tests.scorers.test_service_rules import BODY, serving
from tests.support.fake_scorer import FakeScorer

core = pytest.importorskip("openenv.core")


def served(scorer, **options):
    from kernelbench_env.integrations.openenv import mount

    config = load_config(None, {"env.problems": "starter/relu"})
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
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


@pytest.mark.parametrize("value", ["NaN", "1e999", '"\\ud800"'])
async def test_a_value_that_json_cannot_quote_is_refused_clearly(value):
    bodies = [
        ("reset", '{"seed": X}'),
        ("step", '{"action": X}'),
        ("step", '{"action": {"completion": "wrong", "tokens": X}}'),
    ]
    async with served(FakeScorer()) as http:
        for route, body in bodies:
            headers = {"Content-Type": "application/json"}
            reply = await http.post(f"/openenv/{route}", content=body.replace("X", value), headers=headers)
            assert reply.status_code == 422 and "not valid" in reply.json()["detail"]
