"""The ways to ask a server for completions: what to send, and how to read the answer."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelbench_env.inference.policy import Prompt, Sampling, SamplingError
from kernelbench_env.settings import EnvSettings

Json = dict[str, Any]

# vLLM fills in what is not sent from the model's generation config, and the trainer would not know.
_UNFILTERED = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# Gateways pass on each provider's own words.
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use"), "stop"),
    "abort": "abort",
}


@dataclass(frozen=True)
class SamplingRequest:
    model: str
    prompt: Prompt
    count: int
    sampling: Sampling
    settings: EnvSettings


@dataclass(frozen=True)
class Choice:
    text: str
    finish_reason: str | None
    exact: tuple[list[int], list[float]] | None = None
    """The sampled token ids, and the logprob of each."""
    message: Json | None = None


@dataclass(frozen=True)
class Api:
    name: str
    path: str
    body: Callable[[SamplingRequest], Json]
    choices: Callable[[Json], list[Choice]]
    hosted: bool = False
    """It sends only the fields of OpenAI's own API, and those that the user has set."""


def _self_hosted(request: SamplingRequest) -> Json:
    sampling = request.sampling
    filters = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
    return {"n": request.count, "max_tokens": sampling.max_tokens, **filters, **_UNFILTERED}


def _exact(tokens: list[int], logprobs: list[float]) -> tuple[list[int], list[float]]:
    if not tokens or len(tokens) != len(logprobs):
        raise ValueError(f"{len(tokens)} token ids with {len(logprobs)} logprobs")
    if not all(isinstance(token, int) and token >= 0 for token in tokens) or not all(map(math.isfinite, logprobs)):
        raise ValueError("a token id is not valid, or a logprob is not finite")
    return tokens, logprobs


def _completions_body(request: SamplingRequest, logprobs: int) -> Json:
    return {
        "model": request.model,
        "prompt": request.prompt.tokens,
        "logprobs": logprobs,
        "return_token_ids": True,
        **_self_hosted(request),
    }


def _vllm_choices(answer: Json) -> list[Choice]:
    return [
        Choice(c["text"], c["finish_reason"], _exact(c["token_ids"], c["logprobs"]["token_logprobs"]))
        for c in answer["choices"]
    ]


def _llama_cpp_choices(answer: Json) -> list[Choice]:
    choices = []
    for choice in answer["choices"]:
        steps = choice["logprobs"]["content"]
        exact = _exact([step["id"] for step in steps], [step["logprob"] for step in steps])
        choices.append(Choice(choice["text"], choice["finish_reason"], exact))
    return choices


def _generate_body(request: SamplingRequest) -> Json:
    return {"prompt": {"prompt_token_ids": request.prompt.tokens}, "logprobs": 0, **_self_hosted(request)}


def _generate_choices(answer: Json) -> list[Choice]:
    choices = []
    columns = (answer["text"], answer["finish_reasons"], answer["token_ids"], answer["logprobs"])
    for text, reason, tokens, steps in zip(*columns, strict=True):
        logprobs = [step[0][str(token)] for token, step in zip(tokens, steps, strict=True)]
        choices.append(Choice(text, reason, _exact(tokens, logprobs)))
    return choices


def _chat_body(request: SamplingRequest, **extra: Any) -> Json:
    body = {"model": request.model, "messages": request.prompt.messages, **extra}
    if request.prompt.tools:
        body["tools"] = list(request.prompt.tools)
    if effort := request.settings.reasoning_effort:
        body["reasoning_effort"] = effort
    if limit := request.settings.max_reasoning_tokens:
        body["reasoning"] = {"max_tokens": limit}
    return body


def _self_hosted_chat_body(request: SamplingRequest) -> Json:
    switch = {"enable_thinking": request.settings.thinking_mode}
    return _chat_body(request, chat_template_kwargs=switch, **_self_hosted(request))


def _hosted_chat_body(limit_name: str, neutral_too: bool, request: SamplingRequest) -> Json:
    sampling = request.sampling
    filters = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    sent = {name: value for name, value in filters.items() if neutral_too or value != 1}
    top_k = {"top_k": sampling.top_k} if sampling.top_k else {}
    return _chat_body(request, n=request.count, **{limit_name: sampling.max_tokens}, **sent, **top_k)


def _chat_choices(answer: Json) -> list[Choice]:
    """Only what the model itself did is graded. Reasoning can end, or use up the limit, before any content."""
    choices = []
    for choice in answer["choices"]:
        given = choice.get("finish_reason") or "stop"
        if given == "content_filter":
            raise SamplingError("its content filter withheld the completion")
        message = choice["message"]
        if refusal := message.get("refusal"):
            raise SamplingError(f"it refused the prompt: {refusal!r:.200}")
        if not (reason := _FINISH_REASONS.get(given.lower())):
            raise SamplingError(f"the completion ended for the reason {given!r:.80}")
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if message.get("content") is None and reason == "stop" and not (reasoning or message.get("tool_calls")):
            raise SamplingError("the completion has no content")
        text = message.get("content") or ""
        if not isinstance(text, str) or not isinstance(message.get("tool_calls") or [], list):
            raise ValueError("a message's content is not text, or its tool_calls are no list")
        if reasoning:
            text = f"<think>\n{reasoning}" + (f"\n</think>\n\n{text}" if text or message.get("tool_calls") else "")
        choices.append(Choice(text, reason, message=message))
    return choices


# Tried in this order. Hosted chat APIs refuse fields that they do not know, and differ on the name of the limit. Some
# reasoning models refuse `temperature` beside `top_p`, or either at all, even with the value that changes nothing.
APIS = (
    Api("completions", "/completions", lambda r: _completions_body(r, logprobs=0), _vllm_choices),
    Api("completions", "/completions", lambda r: _completions_body(r, logprobs=1), _llama_cpp_choices),
    Api("generate", "/generate", _generate_body, _generate_choices),
    Api("chat", "/chat/completions", _self_hosted_chat_body, _chat_choices),
    *(
        Api("chat", "/chat/completions", functools.partial(_hosted_chat_body, limit, neutral), _chat_choices, True)
        for neutral in (True, False)
        for limit in ("max_tokens", "max_completion_tokens")
    ),
)
