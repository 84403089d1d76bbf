"""A real language model behind the loopback server."""

from collections.abc import Callable
from typing import Any

import torch

from tests.support.inference import Generated, LoopbackServer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generating(model: Any, tokenizer: Any) -> Callable[[list[int], int, int], list[Generated]]:
    """Samples at temperature 1, and reports the logprobs that it sampled from, as vLLM does."""

    def generate(prompt: list[int], count: int, max_tokens: int) -> list[Generated]:
        unfiltered = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        wanted = {"max_new_tokens": max_tokens, "output_logits": True, "return_dict_in_generate": True}
        prompts = torch.tensor([prompt] * count)
        result = model.generate(prompts, attention_mask=torch.ones_like(prompts), **unfiltered, **wanted)
        sampled = result.sequences[:, len(prompt) :]
        logprobs = torch.stack(result.logits, 1).log_softmax(-1).gather(2, sampled[..., None])[..., 0]
        outputs = []
        for tokens, row in zip(sampled.tolist(), logprobs.tolist(), strict=True):
            stopped = tokenizer.eos_token_id in tokens
            end = tokens.index(tokenizer.eos_token_id) + 1 if stopped else len(tokens)
            outputs.append(Generated(tokens[:end], row[:end], "stop" if stopped else "length"))
        return outputs

    return generate


def model_server(model: Any, tokenizer: Any, **options: Any) -> LoopbackServer:
    return LoopbackServer(tokenizer, generating(model, tokenizer), model=SMALL_MODEL, **options)
