"""Drawing a problem's inputs on the device, from several distributions.

Only what `get_inputs` draws from is changed. What it builds from the draws (a symmetric matrix, a softmax, labels, a
mask) is left alone, so every distribution keeps the problem's structure and dtypes.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.device import Device
from kernelbench_env.protocols import NATIVE, SHIFTED, SIGNED

DESCRIPTIONS = {
    NATIVE: "the problem's own inputs",
    SIGNED: "signed inputs",
    SHIFTED: "scaled and shifted inputs",
}
NORMAL_FOR = {torch.rand: torch.randn, torch.randn: torch.randn}
NORMAL_FOR |= {torch.rand_like: torch.randn_like, torch.randn_like: torch.randn_like}  # type: ignore[dict-item]


class _Redrawn(TorchFunctionMode):
    def __init__(self, shifted: bool) -> None:
        super().__init__()
        self._shifted = shifted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawn = NORMAL_FOR.get(func, func)(*args, **kwargs or {})
        if self._shifted and func in NORMAL_FOR and drawn.is_floating_point():
            _scale_and_shift(drawn)
        return drawn


def _scale_and_shift(tensor: torch.Tensor) -> None:
    """Gives every sample, channel and position a scale and a mean of its own.

    With identically distributed elements, half of a large reduction has the mean of the whole, and every image looks
    alike to a network that pools.
    """
    split = min(2, tensor.dim() - 1)
    positions = tensor.shape[split:]
    samples = (*tensor.shape[:split], *(1 for _ in positions))
    scale = 2 ** random.uniform(-1, 2)
    shift = random.choice((-1, 1)) * random.uniform(0.2, 0.8)
    for shape, gain, mean in ((positions, 1.0, shift), (samples, scale, 0.0)):
        factors = tensor.new_empty(shape).uniform_(0.5 * gain, 1.5 * gain)
        offsets = tensor.new_empty(shape).normal_(mean, 0.5 * gain)
        torch.addcmul(offsets, tensor, factors, out=tensor)


def draw(get_inputs: Callable[[], Any], device: Device, distribution: str, seed: int) -> list[Any]:
    device.seed(seed)
    with torch.device(device.kind):
        if distribution == NATIVE:
            inputs = get_inputs()
        else:
            with _Redrawn(distribution == SHIFTED):
                inputs = get_inputs()

    def place(tensor: torch.Tensor) -> torch.Tensor:
        narrowed = device.dtype != torch.float32 and tensor.is_floating_point()
        return tensor.detach().to(device.kind, device.dtype if narrowed else tensor.dtype)

    placed: list[Any] = tree_map_only(torch.Tensor, place, list(inputs))
    return placed
