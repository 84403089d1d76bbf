"""Expressions for tensors: for their exact values, or for draws that are like them."""

import math
from collections.abc import Callable, Sequence

import torch

MAX_WRITTEN_OUT = 1024
_MASKED_BELOW = -9000  # additive masks hold -1e4, -1e9, the dtype's least value or -inf

Field = Callable[[str, list[object]], str]
"""Gives the text for a named quantity that has these values, one for each of the tensors."""


def exactly(tensor: torch.Tensor) -> str | None:
    """None if that would be long."""
    shape, dtype = list(tensor.shape), _dtype(tensor)
    if text := constant(tensor) or _triangle([tensor], str(shape)):
        return text
    if tensor.numel() > 2 and torch.equal(tensor.flatten().cpu().double(), torch.arange(tensor.numel()).double()):
        return f"torch.arange({tensor.numel()}, dtype={tensor.dtype}).view({shape})"
    if tensor.numel() > MAX_WRITTEN_OUT:
        return None
    return f"torch.tensor([{', '.join(map(_number, tensor.flatten().tolist()))}]{dtype}).view({shape})"


def constant(tensor: torch.Tensor) -> str | None:
    if not tensor.numel() or not (tensor == (first := tensor.flatten()[0])).all():
        return None
    return f"torch.full({list(tensor.shape)}, {_number(first.item())}{_dtype(tensor)})"


def like(tensors: Sequence[torch.Tensor], field: Field = lambda _, values: repr(values[0])) -> str:
    """One draw that stands for all of them."""
    shape, dtype = field("shape", [list(each.shape) for each in tensors]), tensors[0].dtype
    values = torch.cat([each.detach().flatten().cpu().to(_wide(dtype)) for each in tensors])
    if dtype.is_complex or not len(values):
        return f"torch.randn({shape}).to({dtype})" if not len(values) else f"torch.randn({shape}, dtype={dtype})"
    low, high = values.min().item(), values.max().item()
    if text := _triangle(tensors, shape):
        return text
    if dtype == torch.bool:
        return f"torch.rand({shape}) < {min(max(values.float().mean().item(), 0.1), 0.9):.2g}"
    if not dtype.is_floating_point:
        lows = field("low", [int(each.min()) if each.numel() else low for each in tensors])
        ends = field("end", [(int(each.max()) if each.numel() else high) + 1 for each in tensors])
        return f"torch.randint({lows}, {ends}, {shape}, dtype={dtype})"
    if low < _MASKED_BELOW and high == 0 and (masked := values == low).logical_or(values == 0).all():
        share = f"{masked.float().mean().item():.2g}"
        return f"torch.zeros({shape}{_dtype(tensors[0])}).masked_fill(torch.rand({shape}) < {share}, {_number(low)})"
    return _floats(values[values.isfinite()], shape, dtype)


def _floats(values: torch.Tensor, shape: str, dtype: torch.dtype) -> str:
    """The judge does not vary a draw that has an offset, so one is written only where it is clearly there."""
    draw, scale, offset = "randn", 1.0, 0.0
    if len(values) > 1 and (spread := values.std().item()):
        low, high, mean = values.min().item(), values.max().item(), values.mean().item()
        if low >= 0:
            offset = low if low > high / 10 else 0.0
            draw, scale = "rand", high - offset
        else:
            scale, offset = spread, mean if abs(mean) > spread else 0.0
    narrow = dtype.itemsize == 1  # torch draws no float8
    text = f"torch.{draw}({shape}{f', dtype={dtype}' * (dtype != torch.float32 and not narrow)})"
    text += f" * {scale:.2g}" * (not 0.8 < scale <= 1 + 0.25 * (draw == "randn")) + f" + {offset:.2g}" * bool(offset)
    return f"({text}).to({dtype})" if narrow else text


def _triangle(tensors: Sequence[torch.Tensor], shape: str) -> str | None:
    """A causal mask: one value up to the diagonal, and another above it."""
    if any(each.dim() < 2 or min(each.shape[-2:]) < 2 or not each.numel() for each in tensors):
        return None
    below, above = tensors[0].flatten()[:2].tolist()
    for each in tensors:
        upper = torch.ones(each.shape[-2:], dtype=torch.bool, device=each.device).triu(1)
        if below == above or not torch.where(upper, each == above, each == below).all():
            return None
    upper_text = f"torch.ones({shape}, dtype=torch.bool).triu(1)"
    return f"torch.full({shape}, {_number(below)}{_dtype(tensors[0])}).masked_fill({upper_text}, {_number(above)})"


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _dtype(tensor: torch.Tensor) -> str:
    return f", dtype={tensor.dtype}" * (tensor.dtype != torch.float32)


def _number(value: complex) -> str:
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
