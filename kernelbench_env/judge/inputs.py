"""A problem's inputs, from several distributions.

Only what `get_inputs` draws from is changed, and inputs that are one value throughout. What it builds from the draws (a
symmetric matrix, a softmax) is left alone, so every distribution keeps the problem's structure and dtypes.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Container, Iterator
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import span
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.weights import varied
from kernelbench_env.judge import fused
from kernelbench_env.judge.ranges import DRAWS, Origins, is_marked, offset_and_scale
from kernelbench_env.protocols import (
    FAINT,
    LOUD,
    LOWERED,
    NATIVE,
    RAISED,
    SHIFTED,
    SIGNED,
    SORTED,
    SPIKED,
    SUNKEN,
    TAILED,
    WIDEST,
)

DESCRIPTIONS = {
    NATIVE: "the problem's own inputs",
    SIGNED: "signed inputs",
    SHIFTED: "scaled and shifted inputs",
    WIDEST: "scaled and shifted inputs",
    SPIKED: "inputs with a few very large elements",
    FAINT: "small negative inputs",
    TAILED: "inputs whose last position is very large",
    SUNKEN: "inputs near -128, whose exponentials are out of range unless a maximum is subtracted first",
    SORTED: "sorted inputs, whose largest elements lie side by side",
    LOUD: "inputs so large that a softmax overflows unless its maximum is subtracted first",
    RAISED: "high inputs, on which a gate may remember its whole history",
    LOWERED: "low inputs, on which a gate may remember its whole history",
}
NORMAL_FOR: dict[Any, Any] = {torch.rand: torch.randn, torch.rand_like: torch.randn_like}
MOST_SCALE, OCTAVES = 4.0, 3  # of a shifted draw, and how far below that it may be
LARGE_DRAW = 4096
MASKED_SHARE = 0.25  # of an input that is all ones
SAME_START = 16  # elements with which every signed draw begins, so that a cache keyed on them gives stale answers
# Each spike is about a thousandth of their sum, which is ten times the least tolerance.
SPIKES = 512
# Times the number of elements. The rest must vanish beside them, or adding it up in blocks would round with a bias.
SPIKE_HEIGHT = 128.0
# Every input has a spike on its last element. At like heights a difference would cancel them, and hide a dropped tail.
LAST_HEIGHTS = (1, 2, 3, 4)
MOST_IN_HALF = 2.0**6  # the sum of their squares must stay in its range
# At this scale a norm's epsilon is about a percent of the variance. Below zero, a maximum that starts from 0 is wrong.
FAINT_SCALE = -(2.0**-5)
# Through a convolution's weights, this is about a percent of a mean over 10,000 positions.
TAIL_HEIGHT = 2.0**8
# Only their level changes, so a softmax is as it was. A language model's logits can lie about this low.
SUNKEN_BY = 128.0
# A sigmoid of a normal draw that is moved this far, or a uniform one to this power, keeps for hundreds of steps.
GATE_SHIFT, GATE_POWER = 8.0, 256


def draws_to_keep(problem: dict[str, Any], device: Device) -> frozenset[int]:
    with _unseeded(problem), torch.device(device.kind), Origins() as origins:
        values = problem["get_inputs"]()
    return origins.as_drawn(list(values))


def draw(
    problem: dict[str, Any], device: Device, distribution: str, seed: int, kept: Container[int] = (), gain: float = 1.0
) -> list[Any]:
    """From the problem's globals. The same seed gives the same inputs, whatever seeds the problem sets."""
    device.seed(seed)
    with _unseeded(problem), torch.device(device.kind), _Redrawn(distribution, device, kept, gain):
        values = problem["get_inputs"]()

    def place(tensor: torch.Tensor) -> torch.Tensor:
        narrowed = device.dtype != torch.float32 and tensor.is_floating_point()
        memory = span(tensor.detach()).to(device.kind, device.dtype if narrowed else tensor.dtype)
        placed = memory.as_strided(tensor.shape, tensor.stride())
        if distribution != NATIVE and not is_marked(tensor) and _is_constant(memory):
            placed = _unlike(memory, distribution).as_strided(tensor.shape, tensor.stride())
            if memory[0] == 1:
                placed[..., 0] = 1  # no row of a mask is empty
        return placed.requires_grad_(tensor.requires_grad)

    placed: list[Any] = tree_map_only(torch.Tensor, place, list(values))
    return placed


def _is_constant(flat: torch.Tensor) -> bool:
    """Its ends are read first, which spares a pass over nearly every input. Integers count only as a mask of ones."""
    if len(flat) < 2 or flat.is_complex() or (first := flat[0].item()) != flat[-1].item():
        return False
    return (math.isfinite(first) if flat.is_floating_point() else first == 1) and bool((flat == first).all())


def _unlike(constant: torch.Tensor, distribution: str) -> torch.Tensor:
    """Ones may be a mask, so they stay 0 or 1. They may also be a divisor, and zeros a variance, so signed inputs
    keep ones as they are and make zeros positive.
    """
    value, uniform = float(constant[0]), torch.rand_like(constant, dtype=torch.float32)
    if value == 1:
        return constant if distribution == SIGNED else (uniform > MASKED_SHARE).to(constant.dtype)
    values = varied(value, uniform)
    return (values.abs_() if distribution == SIGNED and not value else values).to(constant.dtype)


@contextlib.contextmanager
def _unseeded(problem: dict[str, Any]) -> Iterator[None]:
    """Python's and NumPy's generators take our seeds. `_Redrawn` does the same for torch's."""
    bits = random.Random(random.getrandbits(64)).getrandbits
    default_rng = numpy.random.default_rng

    def reseeded(kind: Any) -> type:
        return type(kind.__name__, (kind,), {"__init__": lambda self, *_, **__: kind.__init__(self, bits(32))})

    ours: dict[Any, Any] = {kind: reseeded(kind) for kind in (random.Random, numpy.random.RandomState)}
    kept = ours | {numpy.random.Generator: lambda: default_rng(bits(32))}  # what the problem made when it was imported
    ours[default_rng] = lambda *_, **__: default_rng(bits(32))
    ours |= {seed: lambda *_, **__: None for seed in (random.seed, numpy.random.seed)}
    by_id = {id(theirs): replacement for theirs, replacement in ours.items()}  # not every global can be hashed
    with contextlib.ExitStack() as stack:
        for names in (vars(random), vars(numpy.random), problem):
            changes = {name: by_id[id(value)] for name, value in names.items() if id(value) in by_id}
            if names is problem:
                changes |= {name: kept[type(value)]() for name, value in names.items() if type(value) in kept}
            for name, value in changes.items():
                stack.callback(names.__setitem__, name, names[name])
                names[name] = value
        yield


class _Redrawn(TorchFunctionMode):
    def __init__(self, distribution: str, device: Device, kept: Container[int], gain: float) -> None:
        super().__init__()
        self._distribution, self._device, self._kept, self._gain = distribution, device, kept, gain
        self._numbers = itertools.count()
        self._random = random.Random(random.getrandbits(64))
        # With every input at the largest scale, a product would leave fp16's range.
        self._scales = itertools.chain([MOST_SCALE], itertools.repeat(1.0))
        self._last_heights = itertools.cycle(self._random.sample(LAST_HEIGHTS, len(LAST_HEIGHTS)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._device.seed_torch(self._random.getrandbits(62))
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "generator"}
        if func not in DRAWS or next(self._numbers) in self._kept or self._distribution == NATIVE:
            return func(*args, **kwargs)
        normal = self._distribution in (SIGNED, SHIFTED, WIDEST, LOUD)
        drawn = (NORMAL_FOR.get(func, func) if normal else func)(*args, **kwargs)
        if drawn.is_floating_point() and DRAWS[func]:  # as if it had been drawn plainly, and then scaled
            self._change(drawn.normal_() if normal else drawn.uniform_(), uniform=not normal)
            drawn.mul_(offset_and_scale(func, args, kwargs)[1])
        elif drawn.is_floating_point():
            self._change(drawn, uniform=func in NORMAL_FOR and not normal)
        return drawn

    def _change(self, drawn: torch.Tensor, uniform: bool) -> None:
        if self._distribution in (SHIFTED, WIDEST):
            self._scale_and_shift(drawn)
        elif self._distribution == SIGNED and drawn.numel() >= LARGE_DRAW:
            span(drawn)[:SAME_START] = torch.linspace(1, -1, SAME_START, device=drawn.device)
        elif self._distribution == SPIKED and drawn.numel() >= LARGE_DRAW:
            self._spike(span(drawn))
        elif self._distribution == FAINT:
            drawn.abs_().mul_(FAINT_SCALE)
        elif self._distribution == SUNKEN:
            drawn.sub_(SUNKEN_BY)
        elif self._distribution == LOUD:
            drawn.mul_(self._gain)
        elif self._distribution in (RAISED, LOWERED) and uniform:
            low = drawn.pow(GATE_POWER).clamp_(min=GATE_POWER**-2)
            drawn.copy_(1 - low if self._distribution == RAISED else low)
        elif self._distribution in (RAISED, LOWERED):
            drawn.add_(GATE_SHIFT if self._distribution == RAISED else -GATE_SHIFT)
        elif self._distribution == TAILED and drawn.dim() > 2 and drawn.numel():
            last = drawn
            while last.dim() > 2:
                last = last[..., -1]
            last.uniform_(-TAIL_HEIGHT, TAIL_HEIGHT)
        elif self._distribution == SORTED:  # each row by itself, which makes no new ties
            drawn.copy_(drawn.sort(descending=bool(self._random.getrandbits(1))).values)

    def _scale_and_shift(self, tensor: torch.Tensor) -> None:
        """Gives every sample, channel and position a scale and a mean of its own.

        With identically distributed elements, half of a large reduction has the mean of the whole, and every image
        looks alike to a network that pools.
        """
        split = min(2, tensor.dim() - 1)
        positions = tensor.shape[split:]
        samples = (*tensor.shape[:split], *(1 for _ in positions))
        widest = self._distribution == WIDEST
        scale = next(self._scales) if widest else MOST_SCALE / 2 ** self._random.uniform(0, OCTAVES)
        shift = self._random.choice((-1, 1)) * self._random.uniform(0.2, 0.8)
        steps = [
            (tensor.new_empty(shape).uniform_(gain / 2, 1.5 * gain), tensor.new_empty(shape).normal_(mean, gain / 2))
            for shape, gain, mean in ((positions, 1.0, shift), (samples, scale, 0.0))
        ]
        if fused.takes(tensor) and tensor.is_contiguous():
            fused.scale_and_shift(tensor, *steps[0], *steps[1])
            return
        for factors, offsets in steps:
            torch.addcmul(offsets, tensor, factors, out=tensor)

    def _spike(self, flat: torch.Tensor) -> None:
        """A few elements outweigh all the rest, so that a reduction of any size shows whether it read each of them."""
        count, choose = len(flat), self._random.randrange
        near_the_ends = [at for bits in range(count.bit_length()) for at in (choose(1 << bits), ~choose(1 << bits))]
        places = sorted({at % count for at in near_the_ends} | {choose(count) for _ in range(SPIKES)})
        places = [at for at in places if at]  # a stable variance may take the first element as its pivot
        in_half = torch.float16 in (flat.dtype, self._device.dtype)
        height = min(count * SPIKE_HEIGHT, MOST_IN_HALF) if in_half else count * SPIKE_HEIGHT
        flat[torch.tensor(places, device=flat.device)] = flat.new_empty(len(places)).uniform_(height, 2 * height)
        if not in_half:  # which has no room for a taller one's square
            flat[-1] = height * next(self._last_heights)
