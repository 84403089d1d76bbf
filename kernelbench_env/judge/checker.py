"""Deciding whether an output is right, under either protocol.

A measured tolerance comes from the reference's own rounding noise, on the very inputs in question. The reference is run
again in each way that an honest kernel may round differently. A kernel may be a few times as far from the reference as
those runs are, which also lets it be as exact as it likes.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import is_dense, tensors_in
from kernelbench_env.judge import compare
from kernelbench_env.judge.compare import EXACT, INFINITE, Distance, chunks, distance
from kernelbench_env.judge.reference import DESCRIPTIONS, Case, Reference

FP32_FLOOR = 1e-4
NOISE_FACTOR = 3.0
TRUNCATION_FACTOR = 1.5  # truncating is already the worst honest rounding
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


# The noise of a smaller output is a matter of luck, and says little about the next draw's.
STEADY_ELEMENTS = 1000


class Checker:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._tolerances: dict[str, list[Distance]] = {}

    def calibrate(self, case: Case) -> list[Distance]:
        tolerances = calibrate(self._reference, case)
        if all(expected.numel() >= STEADY_ELEMENTS for expected in case.expected):
            self._tolerances.setdefault(case.distribution, tolerances)
        return tolerances

    def mismatch(self, outputs: Sequence[torch.Tensor], case: Case, calls_before: int = 0) -> str | None:
        """Feedback if the outputs, which have the expected shapes and dtypes, are wrong."""
        device = self._reference.device
        if allclose := device.protocol.allclose:
            return _allclose_mismatch(outputs, case, allclose.tolerance(device.precision, calls_before))
        known = self._tolerances.get(case.distribution) or [floor(e.dtype) for e in case.expected]
        for n, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
            error, tolerance = compare.distance(actual, expected, known[n].elementwise), known[n]
            # Nothing finite is rejected on the noise of another draw.
            if not error.within(tolerance) and error != compare.INFINITE:
                tolerance = tolerance.widened_to(self.calibrate(case)[n])
            if not error.within(tolerance):
                return f"{_which(n, case)} differs on {DESCRIPTIONS[case.distribution]}. " + _explain(
                    actual, expected, error, tolerance
                )
        return None


def _allclose_mismatch(outputs: Sequence[torch.Tensor], case: Case, tolerance: float) -> str | None:
    for n, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        if not compare.allclose(actual, expected, tolerance):
            error = compare.distance(actual, expected).aggregate
            return f"{_which(n, case)} fails allclose at {tolerance:g}. Its relative L2 error is {error:.2g}."
    return None


def _which(n: int, case: Case) -> str:
    return "The output" if len(case.expected) == 1 else f"Output {n}"


def _explain(actual: torch.Tensor, expected: torch.Tensor, error: Distance, tolerance: Distance) -> str:
    place = compare.locate(actual, expected, tolerance.elementwise)
    if error == compare.INFINITE:
        return place
    return (
        f"Relative L2 error {error.aggregate:.2g} (allowed {tolerance.aggregate:.2g}), largest relative error of an "
        f"element {error.elementwise:.2g} (allowed {tolerance.elementwise:.2g}). {place}"
    )
