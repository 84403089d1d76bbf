"""Varying the weights that start as constants, so that leaving out a norm's scale or bias shows in the output."""

import math
from collections.abc import Callable, Sequence

import torch

from kernelbench_env.harness.messages import ConstantWeight


def constants_of(model: torch.nn.Module) -> tuple[ConstantWeight, ...]:
    # A buffer of one element is a number, which a kernel may as well spell out.
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if buffer.numel() > 1]
    found = ((name, weight, _constant_value(weight)) for name, weight in (*model.named_parameters(), *buffers))
    return tuple(ConstantWeight(name, tuple(weight.shape), value) for name, weight, value in found if value is not None)


def vary(model: torch.nn.Module, constants: Sequence[ConstantWeight], seed: int) -> None:
    """Gives each of the reference's constants, and so its partner in any model, the same new values."""
    if not constants:
        return
    partners = _pair(model, constants)
    generator = torch.Generator().manual_seed(seed)
    for constant in constants:
        spread = torch.rand(math.prod(constant.shape), generator=generator, device="cpu") - 0.5
        values = constant.value * (1 + spread) if constant.value else spread / 2
        if (partner := partners.get(constant.name)) is not None:
            partner.copy_(values.view(partner.shape))


def _pair(model: torch.nn.Module, constants: Sequence[ConstantWeight]) -> dict[str, torch.Tensor]:
    parameters = dict(model.named_parameters())
    # A kernel may keep a weight as a buffer or a plain attribute.
    others = dict(model.named_buffers())
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if type(value) is torch.Tensor:
                others[f"{prefix}.{name}".lstrip(".")] = value
    free = {name: (tensor, _constant_value(tensor)) for name, tensor in (parameters | others).items()}
    rules: list[Callable[[ConstantWeight, str], bool]] = [
        lambda constant, name: name == constant.name,
        lambda constant, name: name in parameters and free[name][0].shape == constant.shape,
        lambda constant, name: True,
    ]
    partners: dict[str, torch.Tensor] = {}
    for rule in rules:
        for constant in constants:
            if constant.name in partners:
                continue
            for name, (tensor, value) in free.items():
                alike = value == constant.value and _statistic(name) == _statistic(constant.name)
                if alike and rule(constant, name) and tensor.numel() == math.prod(constant.shape):
                    partners[constant.name] = free.pop(name)[0]
                    break
    return partners


def _statistic(name: str) -> str:
    """Batch statistics pair only with their own kind: a submission in train mode need not keep them at all."""
    return name.partition("running_")[2]


def _constant_value(tensor: torch.Tensor) -> float | None:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return None
    low, high = torch.stack((tensor if tensor.itemsize > 1 else tensor.float()).aminmax()).tolist()
    return low if low == high and math.isfinite(low) else None
