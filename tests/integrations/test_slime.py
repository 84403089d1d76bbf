"""slime's own dataset, rollout and sampling, against a scripted SGLang router. Skipped unless slime can be imported."""

import asyncio
from argparse import Namespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kernelbench_env import BlockingGrader
from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations import slime, workers
from kernelbench_env.system.tasks import SharedCalls
from tests.support.inference import fake_logprob

rollout = pytest.importorskip("slime.rollout.sglang_rollout")

TOKENIZER = byte_tokenizer()
SCRIPT = [("wrong Off by one.", "correct 2"), ("wrong", "correct 2.01"), ("wrong", "wrong"), ("wrong", "unscored")]
SCRIPT += [("wrong", "ABORT")]


class Arguments(Namespace):
    def __getattr__(self, name):  # slime's parser needs Megatron and SGLang, and most of its flags are off by default
        if name.startswith("__"):
            raise AttributeError(name)


async def answer(request):
    """The seed, which slime counts up through a group, picks the episode."""
    body = await request.json()
    turn = TOKENIZER.decode(body["input_ids"]).count("<|assistant|>")
    text = SCRIPT[body["sampling_params"].get("sampling_seed", 0)][turn - 1]
    assert body["sampling_params"]["max_new_tokens"] == 50
    tokens, reason = ([], "abort") if text == "ABORT" else (TOKENIZER.encode(text + "<|end|>"), "stop")
    steps = [(fake_logprob(token), token, None) for token in tokens]
    return web.json_response(
        {"text": text, "meta_info": {"output_token_logprobs": steps, "finish_reason": {"type": reason}}}
    )


async def no_workers(request):
    return web.json_response({"workers": []})


@pytest.fixture
async def args(fake_scorer, tmp_path, monkeypatch):
    from slime.utils import http_utils

    monkeypatch.setattr(workers, "_graders", SharedCalls(1))
    TOKENIZER.save_pretrained(tmp_path)
    app = web.Application()
    app.add_routes([web.post("/generate", answer), web.get("/workers", no_workers)])
    async with Server(app, host="127.0.0.1") as router:
        args = Arguments(
            # The scorer is never reached: the fake one stands in.
            kernelbench={"scorer": "http://127.0.0.1:8400", "reward": "kevin", "max_turns": 2, "turn_credit": "best"},
            custom_generate_function_path="kernelbench_env.integrations.slime.generate",
            rollout_sample_filter_path="kernelbench_env.integrations.slime.settle",
            prompt_data=str(tmp_path / "train.jsonl"),
            input_key="prompt",
            label_key="label",
            hf_checkpoint=str(tmp_path),
            sglang_router_ip="127.0.0.1",
            sglang_router_port=router.port,
            sglang_enable_deterministic_inference=True,
            n_samples_per_prompt=len(SCRIPT),
            rollout_max_response_len=50,
            rollout_seed=0,
            sglang_server_concurrency=8,
            **dict.fromkeys(("rollout_batch_size", "over_sampling_batch_size", "rollout_num_engines"), 1),
            **dict.fromkeys(("rollout_global_dataset", "rollout_top_p"), 1),
        )
        http_utils.init_http_client(args)
        yield args


@pytest.fixture
def source(args):
    from slime.rollout.data_source import RolloutDataSource

    with BlockingGrader(problems="starter/relu", eval_fraction=0) as grader:
        slime.make_dataset(grader).to_json(args.prompt_data)
    return RolloutDataSource(args)


async def test_a_group_plays_two_turns_side_by_side(args, source, fake_scorer):
    score, together = fake_scorer.score, asyncio.Barrier(len(SCRIPT))

    async def first_turns_together(problem, completion):
        if fake_scorer.most_at_once == 0:
            await asyncio.wait_for(together.wait(), 60)
        return await score(problem, completion)

    fake_scorer.score = first_turns_together
    output, _ = await rollout.generate_rollout_async(args, 0, source.get_samples)
    [group] = output.samples
    first, tied, wrong, unscored, aborted = (sample.reward for sample in group)
    assert first == tied == pytest.approx(2.305, abs=1e-3) and wrong == 0
    assert unscored == aborted == pytest.approx(2 * first / 3)
    assert [sample.remove_sample for sample in group] == [False, False, False, True, True]

    sample = group[0]
    response = sample.tokens[-sample.response_length :]
    trained = [step[:2] for step in zip(response, sample.rollout_log_probs, sample.loss_mask, strict=True) if step[2]]
    assert trained == [(t, fake_logprob(t)) for t in TOKENIZER.encode("wrong Off by one.<|end|>correct 2<|end|>")]
    assert "one.<|end|>\n<|user|>\nYour solution's output is wrong.\nOff by one." in TOKENIZER.decode(response)


async def test_tool_calls_are_answered_and_their_results_masked(args, source, monkeypatch):
    replies = ("<tool_call>{", "correct 2")
    monkeypatch.setitem(globals(), "SCRIPT", [replies])
    args.kernelbench |= {"tools": True, "max_turns": 1}
    sample = await slime.generate(args, source.get_samples(1)[0][0], {"max_new_tokens": 50})
    response = sample.tokens[-sample.response_length :]
    own = [token for token, sampled in zip(response, sample.loss_mask, strict=True) if sampled]
    assert TOKENIZER.decode(own) == "<|end|>".join([*replies, ""]) and sample.reward == pytest.approx(2.3)
    assert "could not be read" in TOKENIZER.decode(response)


async def test_an_episode_that_slime_stops_comes_back_untouched(args, source, fake_scorer):
    state, score = rollout.GenerateState(args), fake_scorer.score
    fake_scorer.score = lambda *asked: setattr(state, "aborted", True) or score(*asked)
    sample = await slime.generate(args, source.get_samples(1)[0][0], state.sampling_params)
    state.reset()
    assert (sample.status, sample.tokens, sample.reward) == (sample.Status.ABORTED, [], None)


async def test_mistakes_are_named(args, source):
    sample, args.rollout_sample_filter_path = source.get_samples(1)[0][0], None
    with pytest.raises(InputError, match=r"slime\.settle"):
        await slime.generate(args, sample, {})
    sample.prompt = "Rendered."
    with pytest.raises(InputError, match="--apply-chat-template"):
        await slime.generate(args, sample, {})
