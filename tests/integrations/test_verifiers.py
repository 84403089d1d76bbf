"""verifiers's own loader, agent and client, against a scripted chat API. .ci/verifiers installs it."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kernelbench_env.errors import InputError
from kernelbench_env.integrations import workers
from kernelbench_env.system.tasks import SharedCalls
from tests.support.tools import calling

vf = pytest.importorskip("verifiers.v1")

# The scorer is never reached: the fake one stands in.
SETTINGS = {"scorer": "http://127.0.0.1:8400", "problems": "starter/relu", "eval_fraction": 0, "reward": "kevin"}


def load(**changes):
    taskset = {"id": "kernelbench-verifiers", "settings": SETTINGS | {"max_turns": 2} | changes}
    return vf.load_environment(vf.resolve_env_config({"taskset": taskset}))


@pytest.fixture
def play(fake_scorer, monkeypatch):
    """Plays an episode for each model at once. A model's name is its answers, each perhaps with @ and how it ends."""
    monkeypatch.setattr(workers, "_graders", SharedCalls(1))

    async def answer(request):
        body = await request.json()
        turn = sum(message["role"] in ("user", "tool") for message in body["messages"])
        text, _, reason = body["model"].split(",")[turn - 1].partition("@")
        if reason == "full":
            refusal = {"message": "This model's maximum context length is 4096 tokens.", "code": 400}
            return web.json_response({"error": refusal}, status=400)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason or "stop"}
        if reason in [tool["function"]["name"] for tool in body.get("tools", ())]:
            choice |= {"message": calling(reason, text), "finish_reason": "tool_calls"}
        usage = {"prompt_tokens": 1, "completion_tokens": len(text), "total_tokens": 1 + len(text)}
        fields = {"id": "1", "object": "chat.completion", "created": 0, "model": body["model"], "usage": usage}
        return web.json_response(fields | {"choices": [choice]}, status=400 if reason == "refused" else 200)

    async def play(*models, **changes):
        app, env = web.Application(), load(**changes)
        app.add_routes([web.post("/v1/chat/completions", answer)])
        [task] = env.taskset
        task = type(task)(type(task.data).model_validate_json(task.data.model_dump_json()))  # as a worker gets it
        async with Server(app, host="127.0.0.1") as server, env.serving():
            client = vf.EvalClientConfig(base_url=str(server.make_url("/v1")), api_key_var="NO_SUCH_KEY")
            contexts = [vf.ModelContext(model=model, client=client) for model in models]
            return await asyncio.gather(*(env.run_episode(task, context) for context in contexts))

    return play


async def test_two_turns_are_played_and_paid(play):
    [episode] = await play("wrong Off by one.,correct 2", length_penalty=1, max_token_length=100)
    assert episode.ok, episode.errors
    [trace] = episode.traces
    system, task, _, feedback, _ = trace.branches[0].messages
    assert system.role == "system" and "class Model" in task.content and "Off by one." in feedback.content
    assert trace.reward == pytest.approx(-0.17 + 0.4 * (2.3 - 0.09))
    assert trace.metrics == {"acc": 1, "speedup": 2}


async def test_tool_calls_are_answered_and_only_the_answer_is_paid(play):
    script = "wrong Off by one.@test,correct 9@profile,correct 2", "cheated@test", "correct@test," * 3
    paid, cheat, silent = await play(*script, tools=True, max_tool_calls=2, max_turns=1)
    assert [episode.ok for episode in (paid, cheat, silent)] == [True] * 3
    assert [episode.traces[0].reward for episode in (paid, cheat, silent)] == [pytest.approx(2.3), 0, 0]
    [branch] = paid.traces[0].branches
    assert [message.role for message in branch.messages[2:]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert "Off by one." in branch.messages[3].content


async def test_only_the_models_own_failures_are_paid_as_failures(play):
    lost = ("wrong,unscored", "wrong,correct@abort", "wrong,@refused", "@refused", "@full")
    cut_off, *others = await play("correct 2@length,wrong", *lost)
    assert cut_off.ok and cut_off.traces[0].reward == 0
    assert [episode.ok for episode in others] == [False] * len(lost)


async def test_an_episode_that_fills_the_context_is_paid_for_what_it_did(play):
    scripts = "cheated,@full", "correct 1,@full", "correct@test,@full", "correct 1,correct@test,@full"
    episodes = await play(*scripts, tools=True, reward="default")
    assert [episode.ok for episode in episodes] == [True] * 4
    assert [episode.traces[0].reward for episode in episodes] == pytest.approx([-0.5, 0.65, 0, 0.65])


def test_workers_must_share_a_scorer():
    with pytest.raises(InputError, match=r"taskset\.settings\.scorer"):
        list(load(scorer="local").taskset)
