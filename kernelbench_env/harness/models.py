"""Building the reference and a submission alike, so that both have the same weights."""

from typing import Any

import torch

from kernelbench_env.harness import weights
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.gradients import Backward, Misfit
from kernelbench_env.harness.messages import Blueprint


def give_weights(model: Any, device: Device, problem: dict[str, Any], blueprint: Blueprint) -> None:
    """To a model that has just been constructed from the blueprint's seed."""
    weights.vary(model, blueprint.constants, blueprint.seed)
    if (seed := blueprint.checkpoint_seed) is not None:
        checkpoint = device.construct(problem["Model"], problem, seed, blueprint.sizes)
        weights.vary(checkpoint, blueprint.constants, seed)
        model.load_state_dict(checkpoint.state_dict(), strict=False)


def as_called(model: torch.nn.Module, device: Device, blueprint: Blueprint) -> torch.nn.Module:
    """The model itself, or with its backward pass. Parameters are paired by name, or else by their values."""
    if blueprint.trained is None:
        return model
    own: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    by_values = {}
    if not all(weight.name in own for weight in blueprint.trained):
        by_values = {(each.shape, each.fingerprint): own[each.name] for each in weights.described(own)}
    partners = []
    for weight in blueprint.trained:
        partner = own.get(weight.name, by_values.get((weight.shape, weight.fingerprint)))
        if partner is None or partner.shape != weight.shape or not partner.requires_grad:
            raise Misfit(f"It needs a parameter `{weight.name}` of shape {weight.shape}, whose gradient is checked.")
        partners.append(partner)
    return Backward(model, partners, device.kind)
