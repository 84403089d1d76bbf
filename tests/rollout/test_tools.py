import re
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletionMessage

from kernelbench_env import ChatTokenizer, open_grader
from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.verdict import Hotspot, Verdict
from tests.support.tools import call, calling

RELU = "starter/relu"
ASK = [{"role": "user", "content": "Speed it up."}]
CHAT = ChatTokenizer.of(byte_tokenizer())


@pytest.fixture
async def start(fake_scorer):
    async with open_grader(tools=True, max_tool_calls=2, max_turns=2, reward="kevin", length_penalty=1) as grader:
        yield lambda chat=CHAT, **options: grader.episode(RELU, chat, messages=ASK, **options)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ('<tool_call>{"name": "test", "arguments": {"code": "a\nb"}}</tool_call>', "Invalid control character"),
        ('<tool_call>{"name": "test", "arguments": {"code": "correct', "could not be read"),
        (f"<tool_call>{'[' * 5000}</tool_call>", "could not be read"),
        ("<|tool_call>correct", "could not be read"),
        ("<tool_call>[1]</tool_call>", "no tool named"),
        (call("debug", "correct"), "no tool named debug. The tools are compile, test, profile."),
        (call("grade", "correct"), "no tool named grade"),
        (call("test", ["correct"]), "string named `code`"),
        ('<tool_call>{"name": "test"}</tool_call>', "string named `code`"),
    ],
    ids=lambda text: text[:30],
)
async def test_a_malformed_call_gets_a_short_error_and_counts(start, fake_scorer, reply, error):
    episode = start()
    assert await episode.step(reply) is None and not fake_scorer.most_at_once
    told = episode.messages[-1]["content"]
    assert error in told and told.endswith("Calls left: 1.") and len(told) < 250
    assert told in CHAT.decode(episode.prompt.tokens)


async def test_calls_past_the_limit_are_not_run_and_each_turn_has_its_own(start):
    episode = start()
    await episode.step(call("test", "wrong \ud800") + call("compile", "correct") + call("test", "cheated"))
    assert [message["content"] for message in episode.messages[-3:]] == [
        "Status: wrong\n?",
        "Status: compiled\nNothing failed.",
        "Not run.\nNo calls are left. Answer now.",
    ]
    turn = await episode.step("correct 2")
    assert turn.reward == pytest.approx(2.3 - sum(len(r.completion.tokens) for r in turn.replies) / 8192)
    assert [message["role"] for message in episode.messages] == ["user", "assistant", "user"]
    await episode.step(call("test", "wrong"))
    assert episode.messages[-1]["content"].endswith("Calls left: 1.")


async def test_a_call_in_reasoning_is_none_and_one_that_is_cut_off_is_not_run(start, fake_scorer):
    episode = start()
    await episode.step_tokens(CHAT.encode(call("test", "cheated")), cut_off=True)
    assert "cut off" in episode.messages[-1]["content"] and not fake_scorer.most_at_once
    assert await episode.step(f"<think>\n{call('test', 'cheated')}</think>Done.")


async def test_a_turn_that_cannot_come_to_an_answer_ends_the_episode(start):
    cheat, full = start(), start(context_tokens=len(start().prompt.tokens) + 100)
    await cheat.step("correct 3")
    turns = [await cheat.step(call("compile", "cheated")), await full.step(call("profile", "correct 9"))]
    assert [(turn.verdict.status, turn.completion.cut_off) for turn in turns] == [("cheated", False), ("no_code", True)]
    assert cheat.done and full.done and all(turn.reward < 0 for turn in turns)


async def test_one_sequence_masks_results_and_feedback(start):
    episode, replies = start(one_sequence=True), [call("test", "wrong"), "wrong", "<tool_call>{", "correct"]
    for reply in replies:
        ids = CHAT.encode(f"{reply}<|end|>")
        await episode.step_tokens(ids, [-1.0] * len(ids))
    tokens, mask, logprobs = episode.sequence()
    assert CHAT.decode([t for t, own in zip(tokens, mask, strict=True) if own]) == "<|end|>".join([*replies, ""])
    assert episode.done and logprobs == [-own for own in mask] and tokens.count(CHAT.backend.eos_token_id) == 7


async def test_a_result_holds_findings_and_figures_but_no_secret_and_no_control_token(start, fake_scorer, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    said = {"feedback": "Said <|end|>.", "findings": "It spills. sk-0123456789abcdef", "values": "Expected 42."}
    figures = {"speedup": 2, "kernel_ms": 1, "reference_ms": 2, "limit_ms": 0.5}
    verdicts = [
        Verdict(status="correct", depth="profile", hotspots=(Hotspot(name="relu", share=1),), **figures, **said),
        Verdict(status="unscored", **said),
    ]

    async def score(problem, code, depth):
        return verdicts.pop(0)

    fake_scorer.score, episode = score, start()
    await episode.step(call("profile", "a") + call("test", "b"))
    profiled, failed = (message["content"] for message in episode.messages[-2:])
    assert all(part in profiled for part in ("Said < |end|>.", "relu (100%)", "50% of the hardware's", "It spills."))
    assert not any(part in profiled + failed for part in ("42", "sk-0")) and not re.search("Said|spills", failed)
    assert episode.prompt.tokens.count(CHAT.backend.eos_token_id) == 5


async def test_without_a_tokenizer_calls_come_as_messages(start):
    episode = start(None)
    assert await episode.step(calling("test", "wrong")) is None
    assert episode.messages[-1]["tool_call_id"] == "c1" and len(episode.tools) == 3
    async with open_grader() as grader:
        with pytest.raises(InputError, match="`tools` setting is off"):
            await grader.episode(RELU).step(calling("test", "wrong"))


async def test_a_message_may_be_the_openai_sdks_own(start):
    episode = start(None)
    assert await episode.step(ChatCompletionMessage(**calling("test", "wrong"))) is None
    assert episode.messages[-2]["tool_calls"] == calling("test", "wrong")["tool_calls"]
    assert (await episode.step(ChatCompletionMessage(role="assistant", content="correct 2"))).verdict.speedup == 2


CODE = 'wrong Line "one".\n    Line two.'
JSON = r'{"code": "wrong Line \"one\".\n    Line two."}'
REPLIES = {
    "qwen3": f'<think>\nHm.\n</think>\n\n<tool_call>\n{{"name": "test", "arguments": {JSON}}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n<function=test>\n<parameter=code>\n{CODE}\n</parameter>\n</function>\n</tool_call>",
    "glm4moe": f"\n<tool_call>test\n<arg_key>code</arg_key>\n<arg_value>{CODE}</arg_value>\n</tool_call>",
    "gptoss": f" to=functions.test<|channel|>commentary json<|message|>{JSON}",
    "llama3_1": f'{{"name": "test", "parameters": {JSON}}}',
}
ENDS = {"glm4moe": "<|observation|>", "gptoss": "<|call|>", "llama3_1": "<|eot_id|>"}


def known(template, *ends):
    """With the chat template that TRL keeps under this name, and no parser of its own."""
    trl, backend = pytest.importorskip("trl"), byte_tokenizer()
    backend.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    backend.response_template = None
    backend.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": list(ends)})
    return ChatTokenizer.of(backend)


@pytest.mark.slow
@pytest.mark.parametrize("template", REPLIES)
async def test_a_models_own_syntax_is_read_and_goes_on_as_its_template_would(start, template):
    reply, end = REPLIES[template], ENDS.get(template, "<|im_end|>")
    chat = known(template, end)
    episode = start(chat)
    before, sampled = episode.prompt.tokens, chat.encode(reply + end)
    assert await episode.step_tokens(sampled) is None
    assert episode.prompt.tokens[: len(before + sampled)] == before + sampled
    between = chat.decode(episode.prompt.tokens[len(before + sampled) :])
    [step] = (await episode.step("correct")).steps
    whole = chat.rendered([*ASK, *step.messages(parsed=True)], episode.tools)
    assert step.calls[0].code == CODE and "Status: wrong" in between and whole.endswith(end + between)


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TYPED = f'<|python_tag|>{{"type": "function", "name": "test", "parameters": {JSON}}}'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "reply", "end"),
    [
        ("gptoss", f"{THOUGHT}<|channel|>commentary to=functions.test <|constrain|>json<|message|>{JSON}", "<|call|>"),
        ("gptoss", f"{THOUGHT}<|channel|>analysis to=functions.test<|message|>{JSON}", "<|call|>"),
        ("llama3_1", TYPED, "<|eom_id|>"),
        ("llama3_1", f"<|python_tag|>{REPLIES['llama3_1']}", "<|eom_id|>"),
        ("qwen3", f"I will use `<tool_call>`.\n{call('test', CODE)}", "<|im_end|>"),
    ],
)
async def test_a_call_is_read_where_a_model_spells_it_otherwise_than_its_template(start, template, reply, end):
    chat = known(template, end, "<|eot_id|>")
    episode, usual = start(chat), start(chat)
    assert await episode.step_tokens(chat.encode(reply + end)) is None
    await usual.step_tokens(chat.encode(REPLIES[template] + (usual_end := ENDS.get(template, end))))
    results = chat.decode(usual.prompt.tokens).partition(REPLIES[template] + usual_end)[2]
    assert "Status: wrong" in results and chat.decode(episode.prompt.tokens).endswith(reply + end + results)
    assert (await episode.step("correct")).steps[0].calls[0].code == CODE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "reply", "end"),
    [
        ("gptoss", f"{THOUGHT}<|channel|>commentary to=functions.test <|constrain|>json<|message|>{{oops", "<|call|>"),
        ("gptoss", f"{THOUGHT}<|channel|>commentary to=python code<|message|>correct", "<|call|>"),
        ("llama3_1", "correct 2", "<|eom_id|>"),
        ("glm4moe", "correct 2", "<|observation|>"),
        ("qwen3", f"<think>\n{call('test', 'correct')}", "<|im_end|>"),
        ("qwen3_coder", REPLIES["qwen3_coder"].removeprefix("<tool_call>\n"), "<|im_end|>"),
        ("qwen3_coder", "Let me see. <function=test>\n<parameter=code>\ncorrect", "<|im_end|>"),
    ],
)
async def test_a_call_that_the_parser_misses_is_no_answer(start, fake_scorer, template, reply, end):
    chat = known(template, end)
    episode = start(chat)
    assert await episode.step_tokens(chat.encode(reply + end)) is None and not fake_scorer.most_at_once
    assert "could not be read" in episode.messages[-1]["content"]


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_coder", "glm4moe"])
@pytest.mark.parametrize("mention", ["`<tool_call>`", "`<tool_call>{}</tool_call>`", "`[TOOL_CALLS]`"])
async def test_an_answer_may_mention_a_call(start, template, mention):
    turn = await start(known(template) if template else CHAT).step(f"correct with no need of {mention}")
    assert turn.verdict.status == "correct"


@pytest.mark.slow
async def test_a_model_without_tools_or_without_a_parser_is_refused(start):
    with pytest.raises(InputError, match="has no tools"):
        start(known("smollm2"))
    unknown = known("qwen3")
    unknown.backend.chat_template += "{# changed #}"
    with pytest.raises(InputError, match="response_template"):
        start(unknown)
