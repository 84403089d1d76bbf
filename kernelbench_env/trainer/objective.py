"""PPO's clipped objective. A sample's advantage is its score less its group's mean, and every token weighs the same.

Scores are not divided by their group's spread, which would make a 1% gain in speed teach as much as a correct kernel.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelbench_env.errors import InputError
from kernelbench_env.trainer.memory import CHUNK_TOKENS

_NOT_SAMPLED = -100


@dataclass(frozen=True)
class _Row:
    tokens: list[int]
    sampled: list[int]
    """The positions of the tokens that the model wrote."""
    sampler_logprobs: list[float]
    advantage: float
    temperature: float


def add_gradients(model: Any, groups: Sequence[dict[str, Any]], clip: float) -> dict[str, float]:
    """Adds the gradient of a batch's loss to the model's parameters, and gives figures over its tokens."""
    rows = [row for group in groups for row in _rows(group)]
    count = sum(len(row.sampled) for row in rows)
    taught = [_backward(model, row, clip, 1 / count) for row in rows if row.advantage and row.sampled]
    if not taught:
        return {"tokens": 0}
    ratios, clipped = map(torch.cat, zip(*taught, strict=True))
    return {"tokens": len(ratios), "ratio": ratios.mean().item(), "clipped_share": clipped.float().mean().item()}


def _rows(group: dict[str, Any]) -> Iterator[_Row]:
    if not group["inference_logprobs"]:
        raise InputError("A group has no inference_logprobs, so its importance ratios are unknown.")
    overrides = group["overrides"] or [{}] * len(group["scores"])
    scores = {n: score for n, score in enumerate(group["scores"]) if not overrides[n].get("set_advantage_to_zero")}
    temperature = (group["generation_params"] or {}).get("temperature", 1.0)
    for n, score in scores.items():
        sampled = [place for place, label in enumerate(group["masks"][n]) if place and label != _NOT_SAMPLED]
        logprobs = [group["inference_logprobs"][n][place] for place in sampled]
        yield _Row(group["tokens"][n], sampled, logprobs, score - statistics.mean(scores.values()), temperature)


def _backward(model: Any, row: _Row, clip: float, weight: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives each sampled token's importance ratio, and whether the clip took its gradient away."""
    tokens, sampled, before = (
        torch.tensor(values, device=model.device) for values in (row.tokens, row.sampled, row.sampler_logprobs)
    )
    logits = model(input_ids=tokens[None], logits_to_keep=sampled - 1, use_cache=False).logits.squeeze(0)
    # Logits outweigh all other activations. The loss is a sum over tokens, so only a chunk is ever held in float32.
    gradient, ratios, clipped = torch.empty_like(logits), [], []
    for start in range(0, len(sampled), CHUNK_TOKENS):
        part = slice(start, start + CHUNK_TOKENS)
        chunk = logits[part].detach().requires_grad_()
        logprobs = (chunk.float() / row.temperature).log_softmax(-1).gather(1, tokens[sampled[part], None])[:, 0]
        ratio = (logprobs - before[part]).exp()
        gain, bounded = ratio * row.advantage, ratio.clamp(1 - clip, 1 + clip) * row.advantage
        [gradient[part]] = torch.autograd.grad(-weight * torch.minimum(gain, bounded).sum(), chunk)
        ratios.append(ratio.detach())
        clipped.append(bounded < gain)
    logits.backward(gradient)
    return torch.cat(ratios), torch.cat(clipped)
