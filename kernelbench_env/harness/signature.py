"""What a kernel may assume about its arguments. Exported modules hold a copy of this, so it needs only torch."""

from typing import Any

import torch


def signature(value: Any) -> str:
    """The shapes, strides and dtypes of its tensors, and its other values."""
    if isinstance(value, torch.Tensor):
        # A dimension of one element has no stride that matters.
        strides = [0 if size == 1 else stride for size, stride in zip(value.shape, value.stride(), strict=True)]
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}/{strides}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(signature, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {signature(item)}" for key, item in value.items()) + "}"
    return repr(value)
