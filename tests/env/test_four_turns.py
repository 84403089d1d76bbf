"""A whole episode through the real scorer and the real Atropos API: compile error, wrong, correct, faster."""

import asyncio
import os

import pytest

from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.examples import KINDS, example_answers
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.problems import load_problems
from kernelbench_env.rewards import RECIPES, RewardSettings
from kernelbench_env.settings import EnvSettings, ServerSettings
from kernelbench_env.verdict import Verdict
from tests.support.commands import records
from tests.support.inference import fake_logprob, fake_vllm
from tests.support.serving import serving

THOUGHT = "<think>Let me weigh this up.</think>\n"
SHRUG = "I would rather not."

TRITON = """```python
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def apply(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, {value}, mask=at < count)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        apply[(triton.cdiv(x.numel(), {block}),)](x, y, x.numel(), BLOCK={block}, num_warps={warps})
        return y
```"""


def triton_answers(right, wrong):
    """A block that is no power of two, the wrong function, blocks too small to fill the device, and a good one."""
    turns = [(right, 1000, 4), (wrong, 2048, 8), (right, 64, 2), (right, 2048, 8)]
    return [TRITON.format(value=value, block=block, warps=warps) for value, block, warps in turns]


KERNELBENCH_ANSWERS = {
    "1/19": triton_answers("tl.maximum(x, 0.0)", "tl.abs(x)"),
    "1/22": triton_answers("libdevice.tanh(x)", "tl.sigmoid(x)"),
}


async def test_four_turns_on_the_cpu(api, run_dir, cache_dir):
    by_kind = dict(zip(KINDS, example_answers("cpp")["starter/relu"], strict=True))
    answers = {"starter/relu": [by_kind[kind] for kind in ("broken", "wrong", "slow", "good")]}
    await check_episodes(api, answers, devices="cpu", run_dir=run_dir, cache_dir=cache_dir)


@pytest.mark.gpu
@pytest.mark.skipif("KERNELBENCH_DATASET" not in os.environ, reason="set KERNELBENCH_DATASET to a KernelBench checkout")
async def test_four_turns_on_kernelbench_problems(api, run_dir, cache_dir):
    where = {"dataset": os.environ["KERNELBENCH_DATASET"], "run_dir": run_dir, "cache_dir": cache_dir}
    await check_episodes(api, KERNELBENCH_ANSWERS, devices="cuda:0", language="triton", **where)


async def check_episodes(api, answers, **changes):
    """In each rollout one episode gives the four answers, and its sibling starts without code and stays one behind."""
    tokenizer = byte_tokenizer()
    shape = {"group_size": 2, "max_turns": 4, "max_num_workers": len(answers), "max_batches_offpolicy": 100}
    quiet = {"eval_fraction": 0, "steps_per_eval": 0, "tokenizer_name": "bytes"}
    settings = EnvSettings(problems=",".join(answers), rollout_server_url=api.url, **shape, **quiet, **changes)
    sources = {problem.id: problem.source.strip() for problem in load_problems(settings.problems, settings.dataset)}

    def problem_in(text):
        return next((problem for problem, source in sources.items() if source in text), None)

    def answer(prompt):
        if not (problem := problem_in(prompt)):
            return []
        turn = prompt.count("<|assistant|>") - 1
        if turn == 0:
            return [THOUGHT + answers[problem][0], SHRUG]
        return [THOUGHT + answers[problem][turn - (SHRUG in prompt)]]

    api.register(batch_size=8)
    batches = {}
    with fake_vllm(tokenizer, answer) as server:
        env = KernelBenchEnv(settings, [ServerSettings(base_url=server.url)])
        async with serving(env) as alive:
            while len(batches) < len(answers):
                batch = await asyncio.to_thread(api.next_batch, alive, 300)
                batches.setdefault(problem_in(tokenizer.decode(batch[0]["tokens"][0])), batch)
                assert not env._run.train.left_out

    samples = records(settings.run_dir / "samples.jsonl")
    for problem, batch in batches.items():
        rollout = next(s["rollout"] for s in samples if (s["problem"], s["turn"]) == (problem, 4))
        leader, follower = ([s for s in samples if (s["rollout"], s["episode"]) == (rollout, n)] for n in (0, 1))
        for sample, group in zip(leader, batch, strict=True):
            print(f"{problem} turn {sample['turn']}: reward {sample['reward']:.3f}, credit {group['scores'][0]:.3f}")
            print(f"  {sample['verdict']['status']}: {sample['verdict']['feedback']}")
        print(f"Feedback before the last turn:\n{leader[3]['messages'][-1]['content']}")
        check_turns(leader)
        check_credits(leader, follower, batch)
        for episode, turns in enumerate((leader, follower)):
            for sample, group in zip(turns, batch, strict=True):
                check_tokens(tokenizer, sample, group, episode)


def check_turns(turns):
    verdicts = [sample["verdict"] for sample in turns]
    assert [verdict["status"] for verdict in verdicts] == ["compile_error", "wrong", "correct", "correct"]
    assert verdicts[3]["speedup"] > verdicts[2]["speedup"]
    history = [message["content"] for message in turns[3]["messages"][2:]]
    assert all(code.startswith("```python") and "weigh" not in code for code in history[::2])
    for verdict, feedback in zip(verdicts[:3], history[1::2], strict=True):
        assert verdict["feedback"].strip() in feedback
    assert "of the hardware's limit" in history[-1]


def check_credits(leader, follower, batch):
    slow, fast = (RECIPES["default"](Verdict(**sample["verdict"]), RewardSettings()) for sample in leader[2:])
    for episode, (a, b, c, d) in enumerate([(0.02, 0.1, slow, fast), (0, 0.02, 0.1, slow)]):
        assert [sample["reward"] for sample in (leader, follower)[episode]] == pytest.approx([a, b, c, d])
        credits = [a + 0.4 * b + 0.16 * c + 0.064 * d, b + 0.4 * c + 0.16 * d, c + 0.4 * d, d]
        assert [group["scores"][episode] for group in batch] == pytest.approx(credits)


def check_tokens(tokenizer, sample, group, episode):
    prompt = tokenizer.apply_chat_template(sample["messages"], add_generation_prompt=True, return_dict=False)
    said = [*tokenizer.encode(sample["text"], add_special_tokens=False), tokenizer.eos_token_id]
    assert group["tokens"][episode] == prompt + said
    assert group["masks"][episode] == [-100] * len(prompt) + said
    assert group["inference_logprobs"][episode] == [1.0] * len(prompt) + list(map(fake_logprob, said))
