"""Why an output is wrong. The words for the model give away no expected value."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy
import torch

from kernelbench_env.judge import compare
from kernelbench_env.judge.reference import Case, Reference

SEARCH_SECONDS = 0.1  # of the device's time, for a weight that was ignored
NAMES_SHOWN, VALUES_SHOWN = 3, 8


def locate(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> str:
    """Where the elements lie whose relative error is over the bound."""
    total = expected.numel()
    if total == 1:
        got, wanted = actual.item(), expected.item()
        if isinstance(got, float) and math.isfinite(got) and math.isfinite(wanted) and wanted:
            return f"Its one value is {got / wanted:.5g} times what it should be."
        return f"Its one value is {got}."
    wrong = not_finite = 0
    lines = [torch.zeros(size, dtype=torch.bool, device=expected.device) for size in expected.shape]
    first: list[int] = []
    for where, a, errors in compare.relative_errors(actual, expected):
        over = errors > bound
        if not (count := int(over.count_nonzero())):
            continue
        wrong, not_finite = wrong + count, not_finite + int((over & ~a.isfinite()).count_nonzero())
        starts = [piece.start for piece in where] + [0] * (over.dim() - len(where))
        for dim, start in enumerate(starts):
            others = [other for other in range(over.dim()) if other != dim]
            lines[dim][start : start + over.shape[dim]] |= over.any(others) if others else over
        if not first:
            # Torch's takes two seconds to import SymPy.
            index = numpy.unravel_index(int(over.flatten().byte().argmax()), over.shape)
            first = [start + int(at) for start, at in zip(starts, index, strict=True)]
    if not wrong:
        return "No element stands out: the error is small, and spread over all of them."
    kind = "NaN or infinite" if not_finite == wrong else "out of tolerance"
    places = [f"{part} of dimension {dim}" for dim, line in enumerate(lines) if (part := _part(line, wrong))]
    spread = "all at " + " and ".join(places) if places else "everywhere" if 2 * wrong > total else "scattered"
    return f"{wrong} of {total} elements are {kind}, {spread}. The first is at index {first}."


def _part(line: torch.Tensor, wrong: int) -> str:
    """Those indices of one dimension at which something is wrong, if they have a pattern."""
    size, found = len(line), line.nonzero().flatten()
    count, low, high = len(found), int(found[0]), int(found[-1])
    if 4 * count > 3 * size or (wrong == 1 and 0 < low < size - 1):
        return ""
    if count == high - low + 1:
        if low == 0 or high == size - 1:
            return f"the {'last' if low else 'first'} {f'{count} indices' if count > 1 else 'index'}"
        return f"index {low}" if count == 1 else f"indices {low} to {high}"
    steps = found.diff()
    if (low, high) == (0, size - 1) and int((steps > 1).sum()) == 1:
        return "both edges"
    return (
        f"indices {low}, {int(found[1])}, {int(found[2])} and so on"
        if count > 3 and steps.unique().numel() == 1
        else ""
    )


def worst_values(reference: Reference, case: Case, outputs: Sequence[torch.Tensor]) -> str:
    """Of the output that is furthest off. These are expected values, so they are for a person alone."""
    n = max(range(len(outputs)), key=lambda n: compare.distance(outputs[n], case.expected[n]).elementwise)
    worst: list[tuple[float, tuple[int, ...]]] = []
    for where, _, errors in compare.relative_errors(outputs[n], case.expected[n]):
        starts = [piece.start for piece in where] + [0] * (errors.dim() - len(where))
        for error, at in zip(
            *(each.tolist() for each in errors.flatten().topk(min(VALUES_SHOWN, errors.numel()))), strict=True
        ):
            index = numpy.unravel_index(at, errors.shape)
            worst.append((-error, tuple(start + int(place) for start, place in zip(starts, index, strict=True))))
    lines = [
        f"{list(index)}: expected {case.expected[n][index].item():.7g}, got {outputs[n][index].item():.7g}"
        for error, index in sorted(worst)[:VALUES_SHOWN]
        if error
    ]
    return "\n".join([f"{reference.name_of(n, case)} is furthest off at:", *lines])


def ignored_weights(reference: Reference, case: Case, matches: Callable[[list[torch.Tensor]], bool]) -> str:
    """Looks for weights without which the reference gives the submission's output."""
    started, found = time.monotonic(), ""
    for values in _neutral_values(reference):
        if time.monotonic() - started > SEARCH_SECONDS + 2 * case.ms / 1000:
            break
        # A reference may well fail without its weights.
        with reference.rewound(case) as inputs, _filled(reference.build.module, values), contextlib.suppress(Exception):
            if matches(reference.results(reference.model(*inputs), inputs, case.changed)):
                names = ", ".join(f"`{name}`" for name in list(values)[:NAMES_SHOWN])
                found = f" It is what the reference gives without {names}{' and others' * (len(values) > NAMES_SHOWN)}."
                if len(values) == 1:
                    break
    return found


@contextlib.contextmanager
def _filled(model: torch.nn.Module, values: dict[str, float]) -> Iterator[None]:
    weights = [(weight, weight.clone(), values[name]) for name, weight in _weights(model) if name in values]
    try:
        for weight, _, value in weights:
            weight.fill_(value)
        yield
    finally:
        for weight, saved, _ in weights:
            weight.copy_(saved)


def _weights(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_buffers(), *model.named_parameters()]


def _neutral_values(reference: Reference) -> Iterator[dict[str, float]]:
    """All the weights that start as constants, the buffers among them, and then one at a time, from the last."""
    constants = {constant.name: constant.value for constant in reference.build.blueprint.constants}
    buffers = {name: constants[name] for name, _ in reference.build.module.named_buffers() if name in constants}
    yield from (values for values in (constants, buffers) if len(values) > 1)
    for name, weight in reversed(_weights(reference.build.module)):
        if name in constants:
            yield {name: constants[name]}
        elif weight.is_floating_point() and weight.squeeze().dim() <= 1:
            yield from ({name: 0.0}, {name: 1.0})
