"""A tolerance from the reference's own rounding noise, measured on the very inputs in question.

The reference is run again in each way that an honest kernel may round differently. A kernel may be a few times as far
from the reference as those runs are, which also lets it be as exact as it likes.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import is_dense, tensors_in
from kernelbench_env.judge.compare import EXACT, INFINITE, Distance, chunks, distance
from kernelbench_env.judge.reference import Case, Reference

FP32_FLOOR = 1e-4
NOISE_FACTOR = 3.0
TRUNCATION_FACTOR = 1.5
# The largest of millions of errors varies more between runs than their norm does.
PEAK_FACTOR = 2.5
PEAK_FLOOR_FACTOR = 20.0
JITTER = 2.0**-19
TF32_MANTISSA = ~0x1FFF
TENSOR_CORE_OPERANDS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "convolution": (0, 1)}

Probe = Callable[[Reference, list[Any]], Any]


def floor(dtype: torch.dtype) -> Distance:
    """The least tolerance for an output of this type: room for another order of summation and for fast intrinsics."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return EXACT
    aggregate = max(FP32_FLOOR, 2 * torch.finfo(dtype).eps)
    return Distance(aggregate, min(PEAK_FLOOR_FACTOR * aggregate, 0.1))


def calibrate(reference: Reference, case: Case) -> list[Distance]:
    """One tolerance for each output. Leaves `case.inputs` slightly changed."""
    tolerances = [floor(expected.dtype) for expected in case.expected]
    for probe, factor in _probes(reference, case):
        with reference.rewound(case) as values:
            outputs = tensors_in(probe(reference, values))
        for n, expected in enumerate(case.expected):
            noise = distance(outputs[n], expected, tolerances[n].elementwise / (factor * PEAK_FACTOR))
            if noise != INFINITE:
                allowed = Distance(noise.aggregate, noise.elementwise * PEAK_FACTOR).times(factor)
                tolerances[n] = tolerances[n].widened_to(allowed)
        del outputs
    return tolerances


def in_true_fp32(reference: Reference, values: list[Any]) -> Any:
    reference.device.allow_tf32(False)
    if reference.device.dtype == torch.float32:
        return reference.model(*values)
    widened = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, values)
    return copy.deepcopy(reference.model).float()(*widened)


def _probes(reference: Reference, case: Case) -> Iterator[tuple[Probe, float]]:
    device = reference.device
    if device.is_gpu and device.precision == "tf32":
        yield in_true_fp32, NOISE_FACTOR
        yield _truncating, TRUNCATION_FACTOR
    elif device.dtype != torch.float32:
        yield in_true_fp32, NOISE_FACTOR
    # Jitter breaks ties, which would excuse any index from an argmax.
    if all(expected.is_floating_point() for expected in case.expected):
        yield _jittered, NOISE_FACTOR


def _truncating(reference: Reference, values: list[Any]) -> Any:
    with _Truncation():
        return reference.model(*values)


def _jittered(reference: Reference, values: list[Any]) -> Any:
    """Inputs moved by a few units in the last place show how far the computation amplifies rounding."""
    generator = torch.Generator(reference.device.kind)
    for tensor in tensors_in(values):
        if tensor.dtype == torch.float32 and is_dense(tensor.shape, tensor.stride()):
            for _, piece, _ in chunks(tensor, tensor):
                piece.mul_(torch.empty_like(piece).uniform_(1 - JITTER, 1 + JITTER, generator=generator))
    return reference.model(*values)


class _Truncation(TorchDispatchMode):
    """cuBLAS rounds its operands to TF32, while Triton's `dot` and raw `mma` cut them off, which biases a product."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        operands = (0, 1, 2) if name.startswith("_scaled_dot_product") else TENSOR_CORE_OPERANDS.get(name, ())
        args = [
            (arg.view(torch.int32) & TF32_MANTISSA).view(torch.float32)
            if n in operands and arg.dtype == torch.float32
            else arg
            for n, arg in enumerate(args)
        ]
        return func(*args, **kwargs or {})
