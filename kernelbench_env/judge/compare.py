"""How far one output is from another, in chunks, so that a multi-gigabyte output needs little more memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.linalg import vector_norm

from kernelbench_env.judge import fused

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


def is_discrete(dtype: torch.dtype) -> bool:
    """Its steps are so coarse that an element is either the same or wrong."""
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """One that holds its values, and that torch can do arithmetic in."""
    if dtype.is_complex:
        return torch.complex64
    return torch.float64 if dtype.itemsize > (4 if dtype.is_floating_point else 2) else torch.float32


def not_finite(tensors: Sequence[torch.Tensor]) -> set[str]:
    """Which of `nan`, `inf` and `-inf` they hold."""
    found: set[str] = set()
    for tensor in tensors:
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if tensor.itemsize == 1 or not math.isfinite(vector_norm(tensor, math.inf)):
            for _, piece, _ in chunks(tensor, tensor):
                piece = piece.to(working_dtype(piece.dtype))
                kinds = {"nan": piece.isnan(), "inf": piece.isposinf(), "-inf": piece.isneginf()}
                found |= {name for name, where in kinds.items() if where.any()}
    return found


def identical(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """NaN equals NaN here, which takes the slower test."""
    if norms := fused.norms(actual, expected):
        equal = not any(norms[1:])
    else:
        equal = all(torch.equal(a, e) for _, a, e in chunks(actual, expected))
    return equal or allclose(actual, expected, 0.0, equal_nan=True)


def allclose(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, equal_nan: bool = False) -> bool:
    dtype = torch.float32 if expected.itemsize == 1 else expected.dtype
    pieces = chunks(actual, expected)
    return all(torch.allclose(e.to(dtype), a.to(dtype), tolerance, tolerance, equal_nan) for _, a, e in pieces)


def distance(actual: torch.Tensor, expected: torch.Tensor, enough: float = 0.0) -> Distance:
    """An infinity or NaN must be matched by its like. An elementwise figure under `enough` may be an upper bound."""
    if expected.numel() == 0:
        return EXACT
    dtype, careful = working_dtype(expected.dtype), False
    size, error, peak = fused.norms(actual, expected) or _norms(_pairs(actual, expected, dtype, careful))
    if not (1e-10 < size < math.inf and math.isfinite(error)):  # squares have left float32's range, or a NaN
        dtype, careful = torch.promote_types(dtype, torch.float64), not math.isfinite(size)
        size, error, peak = _norms(_pairs(actual, expected, dtype, careful))
    if peak == 0:
        return EXACT
    if size == 0 or not math.isfinite(error):
        return INFINITE
    typical = size / math.sqrt(expected.numel())
    if peak / typical <= enough:
        return Distance(error / size, peak / typical)
    if dtype == torch.float32 and (norms := fused.norms(actual, expected, typical)):
        return Distance(error / size, norms[2])
    worst = [_relative(a, e, typical).max() for _, a, e in _pairs(actual, expected, dtype, careful)]
    return Distance(error / size, torch.stack(worst).max().item())


def relative_errors(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[Chunk]:
    """Pieces of `actual`, each with the errors of its elements as `Distance.elementwise` counts them."""
    dtype = working_dtype(expected.dtype)
    size = _norms(_pairs(expected, expected, dtype, careful=True))[0]
    typical = min(size / math.sqrt(expected.numel()), 1e30) or 1e-30
    for where, a, e in _pairs(actual, expected, dtype, careful=True):
        yield where, actual[where].to(a), _relative(a, e, typical).nan_to_num_(math.inf, math.inf)


def beyond(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> torch.Tensor:
    """Which elements have a relative error over the bound."""
    over = torch.empty_like(expected, dtype=torch.bool)
    for where, _, errors in relative_errors(actual, expected):
        over[where] = errors > bound
    return over


def _pairs(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, careful: bool) -> Iterator[Chunk]:
    """If `careful`, an expected value that is not finite becomes 0, and its partner 0 if it is the same or else NaN."""
    for where, a, e in chunks(actual, expected):
        a, e = a.to(dtype), e.to(dtype)
        if careful and (special := ~e.isfinite()).any():
            same = (a == e) | (a.isnan() & e.isnan())
            a, e = a.masked_fill(special, math.nan).masked_fill_(special & same, 0), e.masked_fill(special, 0)
        yield where, a, e


def _relative(actual: torch.Tensor, expected: torch.Tensor, typical: float) -> torch.Tensor:
    return (actual - expected).abs().div_(expected.abs().add_(typical))


def _norms(pairs: Iterator[Chunk]) -> tuple[float, float, float]:
    """The L2 norms of the expected values and of the difference, and the largest difference."""
    rows = []
    for _, a, e in pairs:
        difference = a - e
        rows += [vector_norm(e), vector_norm(difference), vector_norm(difference, math.inf)]
    sizes, errors, peaks = torch.stack(rows).view(-1, 3).double().T
    size, error, peak = torch.stack([vector_norm(sizes), vector_norm(errors), peaks.max()]).tolist()
    return size, error, peak
