"""Tool episodes through the commands."""

import asyncio
import json
import shutil

import pytest
from datasets import load_dataset

from kernelbench_env import cli, scorers
from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.settings import EnvSettings, ServerSettings
from tests.support.commands import flags, records
from tests.support.inference import fake_logprob, fake_vllm
from tests.support.serving import serving
from tests.support.tools import ANSWERS, ATTEMPTS, call, calling

TOKENIZER = byte_tokenizer()


def scripted(*episodes, **options):
    """A server that gives each episode's replies in order. Their first ones must differ."""

    def answers(prompt):
        if "ModelNew" not in prompt:
            return []
        if not (place := prompt.count("<|assistant|>") - 1):
            return [replies[0] for replies in episodes]
        return [next(replies[place] for replies in episodes if f"<|assistant|>\n{replies[0]}<|end|>" in prompt)]

    return fake_vllm(TOKENIZER, answers, **options)


def trained(group, row):
    columns = (group[name][row] for name in ("tokens", "masks", "inference_logprobs"))
    steps = list(zip(*columns, strict=True))
    assert all((mask, logprob) in ((-100, 1.0), (token, fake_logprob(token))) for token, mask, logprob in steps)
    return TOKENIZER.decode([token for token, mask, _ in steps if mask != -100])


class Lent:
    """An open scorer, which its borrower does not close."""

    def __init__(self, scorer):
        self._scorer = scorer

    async def __aenter__(self):
        return self._scorer

    async def __aexit__(self, *exc_info):
        pass


async def test_a_model_compiles_tests_and_profiles_and_atropos_gets_what_it_sampled(api, run_dir, scorer, monkeypatch):
    monkeypatch.setattr(scorers, "open_scorer", lambda settings: Lent(scorer))
    careful = [*(f"<think>Try it.</think>{call(name, code)}" for name, code, *_ in ATTEMPTS), ANSWERS["good"]]
    idle = [call(*ATTEMPTS[-1][:2]), "See above."]
    quiet = {"eval_fraction": 0, "steps_per_eval": 0, "tokenizer_name": "bytes", "max_num_workers": 1}
    where = {"run_dir": run_dir, "rollout_server_url": api.url, "devices": "cpu", "include_messages": True}
    settings = EnvSettings(problems="starter/relu", tools=True, group_size=2, **quiet, **where)
    api.register(batch_size=2)
    with scripted(careful, idle) as server:
        async with serving(KernelBenchEnv(settings, [ServerSettings(base_url=server.url)])) as alive:
            [group] = await asyncio.to_thread(api.next_batch, alive, 300)

    assert [trained(group, row) for row in (0, 1)] == ["<|end|>".join([*replies, ""]) for replies in (careful, idle)]
    asked = [request["prompt"] for request in server.requests]
    for row in (0, 1):  # each sampled stretch follows exactly the tokens that the server was given
        masks = group["masks"][row]
        starts = [n for n in range(1, len(masks)) if masks[n - 1] == -100 != masks[n]]
        assert all(group["tokens"][row][:start] in asked for start in starts)
    results = [part.partition("<|end|>")[0] for part in TOKENIZER.decode(group["tokens"][0]).split("<|tool|>\n")[1:]]
    for result, (_, _, status, cause) in zip(results, ATTEMPTS, strict=True):
        assert result.startswith(status) and cause in result
    assert group["scores"][0] > 0.1 and group["scores"][1] == 0
    assert [message["role"] for message in group["messages"][1][2:]] == ["assistant", "tool", "assistant"]
    sample = next(sample for sample in records(run_dir / "samples.jsonl") if sample["episode"] == 0)
    assert [step["calls"][0]["verdict"]["depth"] for step in sample["steps"]] == [name for name, *_ in ATTEMPTS]
    assert (sample["verdict"]["depth"], sample["text"]) == ("grade", ANSWERS["good"])


EPISODES = [
    ["<tool_call>{oops</tool_call>", f"<think>Hm.</think>Let me see.{call('test', 'wrong Off.')}", "correct 2"],
    [call("test", "cheated It replaced the timer.")],
    [call("profile", "correct 9")] * 3,
    ["correct 1"],
]


@pytest.fixture
def played(command, run_dir):
    with scripted(*EPISODES) as server:
        status, _, err = command("process", server, tools=True, max_tool_calls=2, total_steps=1)
    assert status == 0, err
    return err


def by_episode(run_dir):
    return sorted(records(run_dir / "samples.jsonl"), key=lambda sample: sample["episode"])


def test_only_answers_are_paid_and_counted(played, run_dir):
    samples, [group] = by_episode(run_dir), records(run_dir / "groups.jsonl")
    assert [sample["verdict"]["status"] for sample in samples] == ["correct", "cheated", "no_code", "correct"]
    assert group["scores"] == pytest.approx([0.3 + 0.7 * 2 / 3, -0.5, 0, 0.65])
    assert [trained(group, row) for row in range(4)] == ["<|end|>".join([*replies, ""]) for replies in EPISODES]
    assert [sample["completion_tokens"] for sample in samples] == [sum(t != -100 for t in m) for m in group["masks"]]
    assert "samples 4," in played and "correctness 0.5," in played and "tool_calls 1.5," in played
    assert "up to 2 calls to the tools" in samples[0]["messages"][-1]["content"]
    assert cli.main(["inspect", str(run_dir)]) == 0


@pytest.mark.parametrize("regrade", [False, True])
def test_a_replay_makes_the_same_calls(played, run_dir, tmp_path, fake_scorer, regrade):
    fake_scorer.most_at_once = 0
    assert cli.main(["process", *flags(replay=run_dir, run_dir=tmp_path / "again", regrade=regrade)]) == 0
    before, after = (
        [(s["steps"], s["text"], s["reward"]) for s in by_episode(d)] for d in (run_dir, tmp_path / "again")
    )
    assert before == after and bool(fake_scorer.most_at_once) == regrade
    [group] = records(tmp_path / "again/groups.jsonl")
    assert EPISODES[1][0] + "<|end|>" == TOKENIZER.decode([token for token in group["masks"][1] if token != -100])


def test_a_replay_of_the_samples_alone_runs_no_call_that_was_past_the_limit(command, run_dir, tmp_path):
    with scripted([call("test", "wrong") + call("test", "cheated"), "correct 2"]) as server:
        assert command("process", server, tools=True, max_tool_calls=1, total_steps=1)[0] == 0
    copied = shutil.copy(run_dir / "samples.jsonl", tmp_path / "copied.jsonl")
    assert cli.main(["process", *flags(replay=copied, run_dir=tmp_path / "again")]) == 0
    before, after = ([(s["steps"], s["reward"]) for s in by_episode(d)] for d in (run_dir, tmp_path / "again"))
    assert before == after


def test_answers_are_paired_whatever_calls_led_to_them(command, run_dir):
    episodes = [call("test", "wrong a"), "correct 2"], [call("test", "wrong b"), "wrong"], [call("test", "cheated")]
    with scripted(*episodes) as server:
        assert command("process", server, tools=True, group_size=3, total_steps=1)[0] == 0
    assert cli.main(["export", str(run_dir), "--format", "preference"]) == 0
    [pair] = records(run_dir / "export/preference.jsonl")
    assert [pair[side][0]["content"] for side in ("chosen", "rejected")] == ["correct 2", "wrong"]
    assert pair["prompt"][-1]["content"].startswith("Status: wrong\na")


def test_the_export_teaches_good_calls_and_answers_but_no_result(played, run_dir, tmp_path):
    assert cli.main(["export", str(run_dir), "--format", "sft", "--min-speedup", "1.5"]) == 0
    rows = load_dataset("json", data_files=str(run_dir / "export/sft.jsonl"), cache_dir=str(tmp_path))["train"]
    assert [[message["role"] for message in row["completion"]] for row in rows] == [["assistant"]] * 2
    called, answered = (
        TOKENIZER.apply_chat_template(row["prompt"] + row["completion"], tools=row["tools"], tokenize=False)
        for row in rows
    )
    assert called.startswith("<|tools|>") and called.endswith(f"Let me see.{call('test', 'wrong Off.')}<|end|>\n")
    assert "Hm." in called and answered.startswith(f"{called}<|tool|>\nStatus: wrong\nOff.")


def test_a_hosted_model_is_evaluated_through_its_own_tool_calls(command, server, run_dir):
    api, bodies = server(kind="chat"), []
    first = calling("test", "wrong Off by one.") | {"reasoning_details": ["signed"], "refusal": None}
    first["tool_calls"] += [{"id": "c2", "type": "function", "function": {"name": "test", "arguments": '{"code": "'}}]

    def chat(body):
        bodies.append(body)
        if body["messages"][-1]["role"] == "tool":
            return 200, {"choices": [{"message": {"content": "correct 2"}, "finish_reason": "stop"}]}
        return 200, {"choices": [{"message": first, "finish_reason": "tool_calls"}]}

    api._chat = chat
    status, out, err = command("evaluate", api, tools=True, eval_fraction=1, eval_samples=1)
    assert status == 0 and "up to 4 tool calls" in out, err
    assert all(
        [tool["function"]["name"] for tool in body["tools"]] == ["compile", "test", "profile"] for body in bodies
    )
    reply, wrong, malformed = bodies[-1]["messages"][2:]
    assert reply["reasoning_details"] == ["signed"] and "refusal" not in reply
    assert [json.loads(c["function"]["arguments"]) for c in reply["tool_calls"]] == [{"code": "wrong Off by one."}, {}]
    assert (wrong["tool_call_id"], malformed["tool_call_id"]) == ("c1", "c2")
    assert "Off by one." in wrong["content"] and "string named `code`" in malformed["content"]
    assert records(run_dir / "evaluations.jsonl")[0]["statuses"] == {"correct": 1}


def test_bytes_are_not_counted_against_a_chat_apis_context(command, server, run_dir):
    api = server(kind="chat", context=16384)

    def chat(body):
        answered = body["messages"][-1]["role"] == "tool"
        message = {"content": "correct 2"} if answered else calling("test", "wrong " + "word " * 3000)
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}

    api._chat = chat
    status, _, err = command("evaluate", api, tools=True, eval_fraction=1, eval_samples=1)
    assert status == 0, err
    assert records(run_dir / "evaluations.jsonl")[0]["statuses"] == {"correct": 1}


def test_a_chat_template_without_tools_is_refused_at_the_start(command, server, tmp_path, fake_scorer):
    plain = byte_tokenizer()
    plain.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    plain.save_pretrained(tmp_path / "plain")
    status, _, err = command("process", server("correct"), tools=True, tokenizer_name=tmp_path / "plain")
    assert status == 2 and "has no tools" in err and "Starting the scorer" not in err
