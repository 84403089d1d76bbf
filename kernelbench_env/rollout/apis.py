"""The ways to ask a server for completions: what to send, and how to read the answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelbench_env.rollout.policy import Prompt, Sampling
from kernelbench_env.settings import EnvSettings

Json = dict[str, Any]

# vLLM fills in what is not sent from the model's generation config, and the trainer would not know.
_UNFILTERED = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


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


@dataclass(frozen=True)
class Api:
    name: str
    path: str
    body: Callable[[SamplingRequest], Json]
    choices: Callable[[Json], list[Choice]]


def _common(request: SamplingRequest) -> Json:
    return {"n": request.count, "temperature": request.sampling.temperature, "top_p": request.sampling.top_p}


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
        "max_tokens": request.sampling.max_tokens,
        "logprobs": logprobs,
        "return_token_ids": True,
        **_common(request),
        **_UNFILTERED,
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
    return {
        "prompt": {"prompt_token_ids": request.prompt.tokens},
        "max_tokens": request.sampling.max_tokens,
        "logprobs": 0,
        **_common(request),
        **_UNFILTERED,
    }


def _generate_choices(answer: Json) -> list[Choice]:
    choices = []
    columns = (answer["text"], answer["finish_reasons"], answer["token_ids"], answer["logprobs"])
    for text, reason, tokens, steps in zip(*columns, strict=True):
        logprobs = [step[0][str(token)] for token, step in zip(tokens, steps, strict=True)]
        choices.append(Choice(text, reason, _exact(tokens, logprobs)))
    return choices


def _chat_body(request: SamplingRequest, **extra: Any) -> Json:
    body = {"model": request.model, "messages": request.prompt.messages, **_common(request), **extra}
    if effort := request.settings.reasoning_effort:
        body["reasoning_effort"] = effort
    if limit := request.settings.max_reasoning_tokens:
        body["reasoning"] = {"max_tokens": limit}
    return body


def _self_hosted_chat_body(request: SamplingRequest) -> Json:
    switch = {"enable_thinking": request.settings.thinking_mode}
    return _chat_body(request, max_tokens=request.sampling.max_tokens, chat_template_kwargs=switch, **_UNFILTERED)


def _chat_choices(answer: Json) -> list[Choice]:
    choices = []
    for choice in answer["choices"]:
        message = choice["message"]
        text = message.get("content") or ""
        if not isinstance(text, str):
            raise ValueError("a message's content is not text")
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>\n{reasoning}" + (f"\n</think>\n\n{text}" if text else "")
        choices.append(Choice(text, choice.get("finish_reason")))
    return choices


# Tried in this order. Hosted chat APIs refuse fields that they do not know, and differ on the name of the limit.
APIS = (
    Api("completions", "/completions", lambda r: _completions_body(r, logprobs=0), _vllm_choices),
    Api("completions", "/completions", lambda r: _completions_body(r, logprobs=1), _llama_cpp_choices),
    Api("generate", "/generate", _generate_body, _generate_choices),
    Api("chat", "/chat/completions", _self_hosted_chat_body, _chat_choices),
    Api("chat", "/chat/completions", lambda r: _chat_body(r, max_tokens=r.sampling.max_tokens), _chat_choices),
    Api(
        "chat", "/chat/completions", lambda r: _chat_body(r, max_completion_tokens=r.sampling.max_tokens), _chat_choices
    ),
)
