"""The agent loop, called as verl calls it. verl's output class is a plain record here, so that CI needs no verl."""

import asyncio
import sys
import uuid
from types import SimpleNamespace

import pytest

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations import verl_agent, workers
from kernelbench_env.problems import load_problem
from kernelbench_env.system.tasks import SharedCalls
from tests.support.tools import call

TOKENIZER = byte_tokenizer()
ROW = {
    "raw_prompt": [{"role": "user", "content": "Speed it up."}],
    "reward_model": {"ground_truth": load_problem("starter/relu").model_dump_json()},
}


@pytest.fixture(autouse=True)
def _without_verl(monkeypatch, fake_scorer):
    monkeypatch.setitem(sys.modules, "verl.experimental.agent_loop", SimpleNamespace(AgentLoopOutput=SimpleNamespace))
    monkeypatch.setattr(workers, "_graders", SharedCalls(1))


class Sampler:
    def __init__(self, *answers):
        self.answers, self.prompts = list(answers), []

    async def generate(self, request_id, prompt_ids, sampling_params):
        self.prompts.append(prompt_ids)
        answer, aborted, _ = self.answers.pop(0).partition("ABORT")
        tokens = TOKENIZER.encode(answer + ("" if aborted else "<|end|>"))[: sampling_params["max_tokens"]]
        version = {"max_global_steps": 3}
        return SimpleNamespace(
            token_ids=tokens,
            log_probs=[-0.5] * len(tokens),
            routed_experts=None,
            extra_fields=version,
            stop_reason="aborted" if aborted else "completed",
        )


async def play(*samplers, prompt_length=2000, response_length=50, use_v1=True, tokenizer=TOKENIZER, **settings):
    """One group, with an episode for each sampler. Kevin's reward is 0.3 more than the speedup."""
    rollout = SimpleNamespace(prompt_length=prompt_length, response_length=response_length, max_model_len=None)
    config = SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=rollout), trainer={"use_v1": use_v1}, data={})
    settings = {"scorer": "http://127.0.0.1:8400", "reward": "kevin", "max_turns": 2} | settings  # never reached
    loops = [verl_agent.AgentLoop(SimpleNamespace(config=config), each, tokenizer, settings) for each in samplers]
    uid = uuid.uuid4().hex
    return await asyncio.gather(*(loop.run({"temperature": 1}, uid=uid, **ROW) for loop in loops))


async def rewards(*episodes, **settings):
    return [turns[-1].reward_score for turns in await play(*(Sampler(*each) for each in episodes), **settings)]


async def test_each_reply_of_a_tool_episode_is_a_sequence_with_the_answers_reward():
    sampler = Sampler(call("test", "correct 9"), "correct 2")
    [[called, answered]] = await play(sampler, tools=True, max_turns=1, response_length=200)
    assert (
        answered.prompt_ids[: len(called.prompt_ids + called.response_ids)] == called.prompt_ids + called.response_ids
    )
    assert "Status: correct" in TOKENIZER.decode(answered.prompt_ids)
    assert called.reward_score == answered.reward_score == pytest.approx(2.3) and all(called.response_mask)


async def test_each_turn_keeps_its_tokens_and_the_next_sees_the_feedback():
    sampler = Sampler("wrong Off by one.", "correct 2")
    [turns] = await play(sampler)
    assert [turn.prompt_ids for turn in turns] == sampler.prompts
    assert [TOKENIZER.decode(turn.response_ids) for turn in turns] == ["wrong Off by one.<|end|>", "correct 2<|end|>"]
    assert "Off by one." in TOKENIZER.decode(turns[1].prompt_ids).rpartition("<|user|>")[2]
    for turn in turns:
        assert len(turn.response_ids) == len(turn.response_logprobs) == sum(turn.response_mask)
        assert turn.reward_score == pytest.approx(0.4 * 2.3)
        figures = {"score": turn.reward_score, "acc": 1, "speedup": 2, "unscored": 0}
        assert turn.extra_fields == {"max_global_steps": 3, "reward_extra_info": figures}


async def test_a_group_is_settled_together():
    episodes = [("wrong", "correct 2"), ("correct 2.01", "wrong"), ("unscored", "unscored"), ("correct 3", "cheated")]
    first, tied, unscored, cheat = await rewards(*episodes, turn_credit="best")
    assert first == tied == pytest.approx(2.305, abs=1e-3)
    assert cheat == 0
    assert unscored == pytest.approx(2 * first / 3)


@pytest.mark.parametrize("rule", ["best", "discounted"])
@pytest.mark.parametrize("lost", [("wrong", "unscored"), ("wrong", "ABORT"), ("wrong", "correct 9ABORT")])
async def test_an_episode_with_a_lost_turn_gets_no_advantage(rule, lost):
    good, bad, ours, cheat = await rewards(
        ("correct 2", "wrong"), ("wrong", "wrong"), lost, ("cheated", lost[1]), turn_credit=rule
    )
    assert (good, bad, cheat) == (2.3, 0, 0) and ours == pytest.approx(2.3 / 3)


async def test_what_was_aborted_is_masked():
    [turn] = await play(Sampler("ABORT"))
    assert (len(turn.response_ids), turn.response_mask) == (1, [0])


async def test_reasoning_that_the_template_opened_reaches_the_scorer(fake_scorer):
    tokenizer, plain, seen = byte_tokenizer(), fake_scorer.score, []
    tokenizer.chat_template += "<think>"
    fake_scorer.score = lambda problem, completion: seen.append(completion) or plain(problem, completion)
    [turn] = await play(Sampler("x" * 60), tokenizer=tokenizer, max_turns=1, use_v1=False)
    assert seen == ["<think>" + "x" * 50] and turn.reward_score == 0


async def test_an_episode_ends_when_the_context_is_full():
    [turn] = await play(Sampler("wrong", "correct"), prompt_length=60)
    assert turn.num_turns == 2


async def test_an_episode_that_fails_does_not_hold_up_its_group():
    with pytest.raises(HostError, match="No device"):
        await play(Sampler("no_device"), Sampler("wrong", "wrong"))
    async with asyncio.timeout(60):
        while verl_agent._groups:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scorer": "local"}, "settings.scorer"),
        ({"use_v1": False}, "trainer.use_v1"),
        ({"prompt_length": 10}, "data.max_prompt_length"),
    ],
)
async def test_mistakes_are_named(change, message):
    with pytest.raises(InputError, match=message):
        await play(Sampler(), **change)
