import asyncio
import contextlib

import httpx
import pytest

from kernelbench_env.scorers.service.app import bind, create_app, serve
from kernelbench_env.settings import load_config
from tests.support.tools import calling

TOKEN = "a-secret-for-this-test"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
RELU = "starter/relu"


@pytest.fixture
def more():
    return {}


@pytest.fixture
async def url(fake_scorer, more):
    pytest.importorskip("openenv")
    from kernelbench_env.integrations.openenv import mount

    config = load_config(None, {"env.problems": "starter", "env.max_turns": "3", "env.eval_fraction": "0.3"} | more)
    app = create_app(fake_scorer, config.env.scoring(), token=TOKEN, add_routes=lambda a: mount(a, fake_scorer, config))
    with bind("127.0.0.1", 0, TOKEN) as listener:
        listener.listen()
        serving = asyncio.create_task(serve(app, listener))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/openenv"
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving


def client(url, headers=HEADERS):
    from openenv.core import GenericEnvClient

    return GenericEnvClient(base_url=url, headers=headers)


@pytest.mark.parametrize("more", [{"env.tools": "true"}])
async def test_a_step_may_call_tools(url):
    async with client(url) as env:
        assert len((await env.reset(problem=RELU)).observation["tools"]) == 3
        called = await env.step({"completion": "", "tool_calls": calling("test", "wrong Off by one.")["tool_calls"]})
        assert (called.reward, called.done, called.observation["verdict"]) == (None, False, None)
        assert "Off by one." in called.observation["messages"][-1]["content"]
        assert (await env.step({"completion": "correct 3"})).reward == pytest.approx(0.825)


async def test_an_episode_gives_feedback_and_rewards_turn_by_turn(url):
    async with client(url) as env:
        start = await env.reset(problem=RELU)
        assert "class Model" in start.observation["messages"][-1]["content"]
        answers = ["compile_error line 3: no such type", "unscored our disk is full", "correct 3"]
        turns = [await env.step({"completion": answer}) for answer in answers]
        assert [turn.reward for turn in turns] == pytest.approx([0.02, None, 0.825])
        assert [turn.done for turn in turns] == [False, False, True]
        assert "line 3: no such type" in turns[0].observation["messages"][-1]["content"]
        assert "disk" not in turns[1].observation["messages"][-1]["content"]
        assert turns[2].observation["verdict"]["speedup"] == 3
        assert (await env.state())["step_count"] == 3
        with pytest.raises(RuntimeError, match="Call reset first"):
            await env.step({"completion": "correct"})


async def test_clients_have_their_own_episodes_and_share_a_problem_by_seed(url):
    async with client(url) as one, client(url) as two:
        first, second = await one.reset(seed=5), await two.reset(seed=5)
        assert first.observation == second.observation
        await one.step({"completion": "wrong"})
        assert [(await env.state())["step_count"] for env in (one, two)] == [1, 0]


async def test_draws_keep_to_their_side_of_the_split_and_skip_unfit_problems(url, fake_scorer):
    fake_scorer.untrainable = {RELU}
    async with client(url) as env:
        train, held_out = [
            {(await env.reset(seed=seed, held_out=side)).observation["problem"] for seed in range(30)}
            for side in (False, True)
        ]
        assert len(train) > 1 and not train & held_out and RELU not in train | held_out
        with pytest.raises(RuntimeError, match="its output is constant"):
            await env.reset(problem=RELU)


async def test_mistakes_are_named_and_files_are_not_read(url, tmp_path):
    (tmp_path / "private.py").write_text("class Model: ...")
    async with client(url) as env:
        with pytest.raises(RuntimeError, match="not among this server's problems"):
            await env.reset(problem=str(tmp_path / "private.py"))
        with pytest.raises(RuntimeError, match="reset takes"):
            await env.reset(problme=RELU)
    async with httpx.AsyncClient(headers=HEADERS, trust_env=False) as http:
        reply = await http.post(f"{url}/step", json={"action": {"completion": "correct"}})
        assert reply.status_code == 422 and "WebSocket" in reply.json()["detail"]
        assert "completion" in (await http.get(f"{url}/schema")).json()["action"]["properties"]


async def test_the_services_token_guards_it(url):
    with pytest.raises(ConnectionError, match="403"):
        async with client(url, headers=None) as env:
            await env.reset()
