"""Pairing two models' weights. Those that start as constants are varied, so that leaving out a norm's scale shows."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from kernelbench_env.harness.messages import ConstantWeight, Weighed, Weight

_BITS = {1: torch.int8, 2: torch.int16}


def constants_of(model: torch.nn.Module) -> tuple[ConstantWeight, ...]:
    # A buffer of one element is a number, which a kernel may as well spell out.
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if buffer.numel() > 1]
    found = _constant_ones(dict((*model.named_parameters(), *buffers)))
    return tuple(ConstantWeight(name, tuple(weight.shape), value) for name, (weight, value) in found.items())


def vary(model: torch.nn.Module, constants: Sequence[ConstantWeight], seed: int) -> None:
    """Gives each of the reference's constants, and so its partner in any model, the same new values."""
    if not constants:
        return
    partners = _pair(model, constants)
    generator = torch.Generator().manual_seed(seed)
    for constant in constants:
        values = varied(constant.value, torch.rand(math.prod(constant.shape), generator=generator, device="cpu"))
        if (partner := partners.get(constant.name)) is not None:
            partner.copy_(values.view(partner.shape))


def varied(value: float, uniform: torch.Tensor) -> torch.Tensor:
    """Near it, and of its sign."""
    return value * (0.5 + uniform) if value else (uniform - 0.5) / 2


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A weight may be kept as a parameter, a buffer or a plain attribute."""
    found: dict[str, torch.Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if type(value) is torch.Tensor:
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def described(tensors: Mapping[str, torch.Tensor]) -> tuple[Weight, ...]:
    def fingerprint(tensor: torch.Tensor) -> int:
        return int(tensor.detach().flatten().view(_BITS.get(tensor.itemsize, torch.int32)).sum(dtype=torch.int32))

    dense = {name: tensor for name, tensor in tensors.items() if tensor.layout == torch.strided and tensor.numel()}
    return tuple(Weight(name, tuple(each.shape), fingerprint(each.contiguous())) for name, each in dense.items())


def weigh(model: torch.nn.Module, wanted: Sequence[Weight]) -> Weighed:
    own = {weight.name: weight for weight in described(tensors_of(model))}
    held = {weight.fingerprint for weight in own.values()}
    alike = [(own[each.name], each) for each in wanted if each.name in own and own[each.name].shape == each.shape]
    lacks = next((weight.name for weight in wanted if weight.fingerprint not in held), "")
    return Weighed(lacks=lacks[:200], loadable=any(ours != theirs for ours, theirs in alike))


def _pair(model: torch.nn.Module, constants: Sequence[ConstantWeight]) -> dict[str, torch.Tensor]:
    parameters, free = dict(model.named_parameters()), _constant_ones(tensors_of(model))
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


def _constant_ones(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, float]]:
    """With their values, which are read together: a deep net has hundreds, and each reading waits for the device."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()}
    extremes: dict[str, list[float]] = {}
    for device in {tensor.device for tensor in floats.values()}:
        here = {name: t if t.itemsize > 1 else t.float() for name, t in floats.items() if t.device == device}
        both = torch.stack([extreme for tensor in here.values() for extreme in tensor.aminmax()])
        extremes.update(zip(here, both.view(-1, 2).tolist(), strict=True))
    values = {name: low for name, (low, high) in extremes.items() if low == high and math.isfinite(low)}
    return {name: (tensor, values[name]) for name, tensor in floats.items() if name in values}
