"""How far one output is from another, in chunks, so that a multi-gigabyte output needs little more memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.linalg import vector_norm

CHUNK_ELEMENTS = 1 << 25
Chunk = tuple[tuple[slice, ...], torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Distance:
    """Both figures are relative, so the scale of the output does not matter. Also serves as a tolerance."""

    aggregate: float  # |actual - expected| / |expected|, in the L2 norm
    elementwise: float  # the largest |actual - expected| / (|expected| + the root mean square of expected)

    def within(self, tolerance: "Distance") -> bool:
        return self.aggregate <= tolerance.aggregate and self.elementwise <= tolerance.elementwise

    def widened_to(self, other: "Distance") -> "Distance":
        return Distance(max(self.aggregate, other.aggregate), max(self.elementwise, other.elementwise))

    def times(self, factor: float) -> "Distance":
        return Distance(self.aggregate * factor, self.elementwise * factor)


EXACT = Distance(0.0, 0.0)
INFINITE = Distance(math.inf, math.inf)


def chunks(actual: torch.Tensor, expected: torch.Tensor, where: tuple[slice, ...] = ()) -> Iterator[Chunk]:
    """Matching pieces of two tensors of one shape, with `actual`'s on the device of `expected`."""
    piece = expected[where]
    if piece.numel() <= CHUNK_ELEMENTS:
        if piece.numel():
            yield where, actual[where].to(piece.device), piece
        return
    size = expected.shape[len(where)]
    step = max(1, CHUNK_ELEMENTS // (piece.numel() // size))
    for start in range(0, size, step):
        yield from chunks(actual, expected, (*where, slice(start, start + step)))


def all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    floats = [torch.view_as_real(t) if t.is_complex() else t for t in tensors if t.numel()]
    return all(math.isfinite(vector_norm(t, math.inf)) for t in floats if t.is_floating_point())


def identical(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """NaN equals NaN here, which takes the slower test."""
    equal = all(torch.equal(a, e) for _, a, e in chunks(actual, expected))
    return equal or allclose(actual, expected, 0.0, equal_nan=True)


def allclose(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, equal_nan: bool = False) -> bool:
    return all(torch.allclose(e, a, tolerance, tolerance, equal_nan) for _, a, e in chunks(actual, expected))


def distance(actual: torch.Tensor, expected: torch.Tensor, enough: float = 0.0) -> Distance:
    """`expected` must be finite. An elementwise figure under `enough` may be an upper bound, which is quicker."""
    if expected.numel() == 0:
        return EXACT
    dtype = torch.complex64 if expected.is_complex() else torch.float32
    if expected.dtype in (torch.float64, torch.int32, torch.int64):
        dtype = torch.float64
    size, error, peak = _norms(actual, expected, dtype)
    if not (1e-10 < size < math.inf and math.isfinite(error)):  # squares have left float32's range, or a NaN
        dtype = torch.promote_types(dtype, torch.float64)
        size, error, peak = _norms(actual, expected, dtype)
    if peak == 0:
        return EXACT
    if size == 0 or not math.isfinite(error):
        return INFINITE
    typical = size / math.sqrt(expected.numel())
    if peak / typical <= enough:
        return Distance(error / size, peak / typical)
    worst = [_relative(a.to(dtype), e.to(dtype), typical).max() for _, a, e in chunks(actual, expected)]
    return Distance(error / size, torch.stack(worst).max().item())


def locate(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> str:
    """Where a rejected output differs, for the model. Gives away no expected value."""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    typical = min(_norms(expected, expected, dtype)[0] / math.sqrt(expected.numel()), 1e30) or 1e-30
    over = not_finite = 0
    worst, index = -1.0, [0] * expected.dim()
    for where, a, e in chunks(actual, expected):
        errors = _relative(a.to(dtype), e.to(dtype), typical).nan_to_num_(math.inf, math.inf)
        over += int((errors > bound).count_nonzero())
        not_finite += int((~a.isfinite()).count_nonzero())
        if (largest := errors.max().item()) > worst:
            worst, flat = largest, int(errors.argmax())
            for dim in reversed(range(errors.dim())):
                flat, index[dim] = divmod(flat, errors.shape[dim])
                index[dim] += where[dim].start if dim < len(where) else 0
    if not_finite:
        return f"{not_finite} of {expected.numel()} elements are NaN or infinite, one of them at index {index}."
    return f"{over} of {expected.numel()} elements are out of tolerance; the largest error is at index {index}."


def _relative(actual: torch.Tensor, expected: torch.Tensor, typical: float) -> torch.Tensor:
    return (actual - expected).abs().div_(expected.abs().add_(typical))


def _norms(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> tuple[float, float, float]:
    """The L2 norms of `expected` and of the difference, and the largest difference."""
    rows = []
    for _, a, e in chunks(actual, expected):
        e = e.to(dtype)
        difference = a.to(dtype) - e
        rows += [vector_norm(e), vector_norm(difference), vector_norm(difference, math.inf)]
    sizes, errors, peaks = torch.stack(rows).cpu().double().view(-1, 3).T
    return vector_norm(sizes).item(), vector_norm(errors).item(), peaks.max().item()
