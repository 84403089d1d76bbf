"""The trainer's gradients, against PPO's in closed form."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from kernelbench_env.errors import InputError
from kernelbench_env.trainer import objective
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.usefixtures("one_thread")

CLIP = 0.2


@pytest.fixture
def model(tmp_path):
    return AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path))


def logprob(model, tokens, place, temperature=1.0):
    return (model(torch.tensor([tokens[:place]])).logits[0, -1] / temperature).log_softmax(-1)[tokens[place]]


def group_of(model, samples, scores, temperature=1.0, **fields):
    """A sample is a list of (token, its importance ratio), with None for a token that was not sampled."""
    group = {"tokens": [], "masks": [], "inference_logprobs": [], "scores": scores, "overrides": None}
    for sample in samples:
        group["tokens"].append(tokens := [token for token, _ in sample])
        group["masks"].append([token if ratio else -100 for token, ratio in sample])
        group["inference_logprobs"].append(
            [
                logprob(model, tokens, place, temperature).item() - math.log(ratio) if ratio else 1.0
                for place, (_, ratio) in enumerate(sample)
            ]
        )
    return group | {"generation_params": {"temperature": temperature}} | fields


def assert_gradients_are_those_of(loss, model):
    for weight, expected in zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True):
        torch.testing.assert_close(weight.grad, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("advantage", "ratio", "slope"),
    [(1, 0.5, -0.5), (1, 0.9, -0.9), (1, 1.1, -1.1), (1, 1.5, 0), (-1, 0.5, 0), (-1, 0.9, 0.9), (-1, 1.5, 1.5)],
)
def test_a_tokens_gradient_is_ppos(model, advantage, ratio, slope):
    """`slope` is the loss's, by the token's logprob. The sibling writes nothing, and only sets the mean."""
    group = group_of(model, [[(5, None), (6, ratio)], [(5, None)]], [advantage, -advantage])
    figures = objective.add_gradients(model, [group], CLIP)
    assert_gradients_are_those_of(slope * logprob(model, [5, 6], 1), model)
    assert figures == pytest.approx({"tokens": 1, "ratio": ratio, "clipped_share": float(slope == 0)}, rel=1e-5)


def test_a_batch_is_the_mean_over_its_sampled_tokens(model, monkeypatch):
    monkeypatch.setattr(objective, "CHUNK_TOKENS", 2)
    good = [(1, None), (2, 1.0), (3, 1.5), (4, None), (5, 0.5), (6, 1.1), (7, 0.9)]  # 4 is a tool's reply
    bad, unscored = [(1, None), (8, 0.5), (9, 1.5)], [(1, None), (10, 1.0)]
    overrides = [{}, {}, {"set_advantage_to_zero": True}]
    groups = [
        group_of(model, [good, bad, unscored], [0.9, 0.1, 7], temperature=0.7, overrides=overrides),
        group_of(model, [unscored] * 3, [0.1] * 3),
    ]
    figures = objective.add_gradients(model, groups, CLIP)
    slopes = [(good, {1: -1.0, 4: -0.5, 5: -1.1, 6: -0.9}), (bad, {2: 1.5})]
    loss = sum(
        0.4 * slope * logprob(model, [token for token, _ in sample], place, 0.7)
        for sample, by_place in slopes
        for place, slope in by_place.items()
    )
    assert_gradients_are_those_of(loss / 10, model)
    assert figures == pytest.approx({"tokens": 7, "ratio": 1, "clipped_share": 2 / 7}, rel=1e-5)


def test_a_group_without_logprobs_is_refused(model):
    with pytest.raises(InputError, match="no inference_logprobs"):
        objective.add_gradients(model, [group_of(model, [[(5, None)]], [1], inference_logprobs=None)], CLIP)
