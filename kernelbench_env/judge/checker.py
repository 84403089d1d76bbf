"""Deciding whether an output is right, under either protocol.

A measured tolerance comes from the reference's own rounding noise, on the very inputs in question. The reference is run
again in each way that an honest kernel may round differently. A kernel may be a few times as far from the reference as
those runs are, which also lets it be as exact as it likes. An element of a discrete output may differ only where
such runs change it too, which is at a tie or on a rounding edge.

Those runs keep to the reference's choices, such as a router's, so a flip widens no tolerance. Instead an element may
have any value that it takes when near-ties are settled otherwise.
"""

import contextlib
import copy
import functools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import span, tensors_in
from kernelbench_env.harness.modes import Choice, Choosing, Mode, Truncating, Widening
from kernelbench_env.judge import compare, diagnosis
from kernelbench_env.judge.compare import EXACT, INFINITE, Distance, chunks, distance
from kernelbench_env.judge.inputs import DESCRIPTIONS
from kernelbench_env.judge.probes import with_products_in_half
from kernelbench_env.judge.reference import Case, Reference
from kernelbench_env.protocols import FAINT, LOUD, TAILED

FP32_FLOOR = 1e-4
LOUD_FLOOR = Distance(0.05, 1e9)  # such inputs are to show an overflow, and their few near-ties make rounding erratic
NOISE_FACTOR = 3.0
TRUNCATION_FACTOR = 1.5  # truncating is already the worst honest rounding
# The largest of millions of errors varies more between runs than their norm does.
PEAK_FACTOR = 2.5
PEAK_FLOOR_FACTOR = 20.0
JITTER = 2.0**-19
# Each run settles an exact tie one way or the other, so an honest choice stays unexplained once in 2 ** this.
EDGE_RUNS = 40
TF32_JITTER = 2.0**-8
_CHOOSES = re.compile(r"arg(max|min)|topk|sort|kthvalue|gather|index|index_select|embedding|scatter\w*")

Probe = Callable[[Reference, list[Any]], Any]


def floor(dtype: torch.dtype, distribution: str = "") -> Distance:
    """The least tolerance for an output of this type: room for another order of summation and for fast intrinsics."""
    if compare.is_discrete(dtype):
        return EXACT
    if distribution == LOUD:
        return LOUD_FLOOR
    aggregate = max(FP32_FLOOR, 2 * torch.finfo(dtype).eps)
    return Distance(aggregate, min(PEAK_FLOOR_FACTOR * aggregate, 0.1))


def calibrate(reference: Reference, case: Case) -> list[Distance]:
    """One tolerance for each output. Leaves `case.inputs` slightly changed."""
    *_, tolerances = _widening(reference, case)
    return tolerances


def _widening(reference: Reference, case: Case) -> Iterator[list[Distance]]:
    """The tolerances after each further run of the reference. They only grow, and siblings share the runs."""
    in_half = [(with_products_in_half, NOISE_FACTOR)] if case.distribution in (FAINT, TAILED) else []
    for run, (probe, factor) in enumerate([*in_half, *_probes(reference)]):
        if run == len(case.tolerances):
            case.tolerances.append(_widened(reference, case, probe, factor))
        yield case.tolerances[run]


def _widened(reference: Reference, case: Case, probe: Probe, factor: float) -> list[Distance]:
    tolerances = (
        list(case.tolerances[-1]) if case.tolerances else [floor(e.dtype, case.distribution) for e in case.expected]
    )
    # Jitter breaks ties, which would excuse any index from an argmax.
    wanted = [n for n, e in enumerate(case.expected) if probe is not _jittered or not compare.is_discrete(e.dtype)]
    if not wanted:
        return tolerances
    choices = _choices(reference, case)
    outputs = rerun(reference, case, probe, Choosing(choices) if choices else None)
    for n in wanted:
        noise = distance(outputs[n], case.expected[n], tolerances[n].elementwise / (factor * PEAK_FACTOR))
        if noise != INFINITE:
            allowed = Distance(noise.aggregate, noise.elementwise * PEAK_FACTOR).times(factor)
            tolerances[n] = tolerances[n].widened_to(allowed)
    return tolerances


def has_steady_infinities(reference: Reference, case: Case) -> bool:
    """Whether what is not finite in the output belongs there, as a mask does, and does not come of rounding."""
    if any(e.numel() and not e.to(compare.working_dtype(e.dtype)).isfinite().any() for e in case.expected):
        return False
    probes: list[Probe] = [probe for probe, _ in _probes(reference) if probe is not _jittered]
    probes.append(functools.partial(_jittered, by=TF32_JITTER))
    return all(INFINITE not in map(distance, rerun(reference, case, probe), case.expected) for probe in probes)


def only_on_edges(reference: Reference, case: Case, n: int, actual: torch.Tensor, noisy: bool) -> bool:
    """Whether each element of a discrete output lies among the values that it takes as the inputs are jittered."""
    expected, dtype = case.expected[n], compare.working_dtype(case.expected[n].dtype)
    if not expected.numel():
        return True
    differing = compare.beyond(actual, expected, 0)
    if (count := int(differing.count_nonzero())) > compare.CHUNK_ELEMENTS:
        return False
    given = actual.to(expected.device)[differing].to(dtype)
    low = high = expected[differing].to(dtype)
    for _ in range(EDGE_RUNS):
        other = _on_nearby_inputs(reference, case, TF32_JITTER if noisy else JITTER)[n]
        low, high = low.minimum(other[differing].to(dtype)), high.maximum(other[differing].to(dtype))
        if bool(((low <= given) & (given <= high)).all()):
            return True
        if count > 8 * int((other != expected).count_nonzero()) + EDGE_RUNS:
            break
    return False


def _on_nearby_inputs(
    reference: Reference, case: Case, by: float | None, mode: Mode | None = None
) -> list[torch.Tensor]:
    results = rerun(reference, case, functools.partial(_jittered, by=by), mode)
    case.inputs = []  # they may be gigabytes
    case.inputs = reference.draw(case.distribution, case.input_seed)
    return results


def with_flips_undone(
    reference: Reference, case: Case, n: int, actual: torch.Tensor, tolerance: Distance
) -> torch.Tensor:
    """`actual`, but with the expected value wherever it has one that another settling of near-ties gives.

    A gradient also flips at a kink, such as a ReLU's at zero, which moving the inputs by a rounding error shows.
    """
    expected, dice = case.expected[n], torch.Generator(reference.device.kind).manual_seed(secrets.randbits(62))
    actual = actual.to(expected.device, copy=True)
    wrong = compare.beyond(actual, expected, tolerance.elementwise / PEAK_FACTOR)
    for _ in range(2 * EDGE_RUNS):
        mode = Choosing(_choices(reference, case), dice)
        if reference.has_gradients:
            other = _on_nearby_inputs(reference, case, None, mode)[n]
            fed = compare.beyond(other, expected, tolerance.elementwise / PEAK_FACTOR)
        else:
            fed = (other := rerun(reference, case, mode=mode)[n]) != expected
        explained = wrong & fed & ~compare.beyond(actual, other, tolerance.elementwise)
        actual, wrong = torch.where(explained, expected, actual), wrong & ~explained
        too_many = int(wrong.count_nonzero()) > EDGE_RUNS * (int(fed.count_nonzero()) + expected.numel() ** 0.5)
        if too_many or distance(actual, expected).within(tolerance):
            break
    return actual


def _choices(reference: Reference, case: Case) -> list[Choice]:
    """None are followed where nothing seems to use them, as when a maximum's index is thrown away."""
    if case.choices is None:
        case.choices = []
        if reference.may(lambda step: _CHOOSES.fullmatch(step.name)):
            with reference.rewound(case) as values, Choosing(case.choices):
                reference.model(*values)
    return case.choices


def rerun(
    reference: Reference,
    case: Case,
    probe: Probe = lambda reference, values: reference.model(*values),
    mode: Mode | None = None,
) -> list[torch.Tensor]:
    with reference.rewound(case) as values:
        with mode or contextlib.nullcontext():
            output = probe(reference, values)
        return reference.results(output, values, case.changed)


def in_true_fp32(reference: Reference, values: list[Any]) -> Any:
    reference.device.allow_tf32(False)
    if reference.device.dtype == torch.float32:
        return reference.model(*values)
    widened = tree_map_only(torch.Tensor, _in_fp32, values)
    output = copy.deepcopy(reference.model).float()(*widened)
    for narrow, wide in zip(tensors_in(values), tensors_in(widened), strict=True):
        if wide is not narrow and wide._version:
            narrow.copy_(wide)
    return output


def _in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def _probes(reference: Reference) -> Iterator[tuple[Probe, float]]:
    device = reference.device
    if device.is_gpu and device.precision == "tf32":
        yield in_true_fp32, NOISE_FACTOR
        yield _truncating, TRUNCATION_FACTOR
    elif device.dtype != torch.float32:
        yield in_true_fp32, NOISE_FACTOR
    if device.dtype == torch.float32 and reference.may(lambda step: step.element_bytes == 2):
        yield _widening_halves, NOISE_FACTOR
    yield _jittered, NOISE_FACTOR


def _widening_halves(reference: Reference, values: list[Any]) -> Any:
    with contextlib.suppress(RuntimeError), Widening():  # a model that reads its values' bits cannot be widened
        return reference.model(*values)
    return reference.model(*values)


def _truncating(reference: Reference, values: list[Any]) -> Any:
    with Truncating():
        return reference.model(*values)


def _jittered(reference: Reference, values: list[Any], by: float | None = None) -> Any:
    """Inputs moved by a few units in the last place show how far the computation amplifies rounding.

    An explicit amount also moves inputs in half precision, whose rounding the run in fp32 otherwise shows. It leaves
    whole numbers alone: they are exact, so `==` on them has no edge.
    """
    generator = torch.Generator(reference.device.kind).manual_seed(secrets.randbits(62))
    for tensor in tensors_in(values):
        if tensor.dtype == torch.float32 or (by and not compare.is_discrete(tensor.dtype) and not tensor.is_complex()):
            if by and not span(tensor)[-4096:].frac().any():
                continue
            amount = max(by or JITTER, 2 * torch.finfo(tensor.dtype).eps)
            for _, piece, _ in chunks(span(tensor), span(tensor)):
                piece.mul_(torch.empty_like(piece).uniform_(1 - amount, 1 + amount, generator=generator))
    return reference.model(*values)


# The noise of a smaller output is a matter of luck, and says little about the next draw's.
STEADY_ELEMENTS = 1000


def _speaks_for_other_draws(case: Case) -> bool:
    return all(expected.numel() >= STEADY_ELEMENTS for expected in case.expected)


def survey(reference: Reference, case: Case) -> dict[str, list[Distance]]:
    """Tolerances for every submission, from a draw that none of them has singled out by failing on it."""
    tolerances = calibrate(reference, case)
    return {case.distribution: tolerances} if _speaks_for_other_draws(case) else {}


class Checker:
    """Of one submission. What it needed measured is not kept for another, whose verdict would then depend on it."""

    def __init__(self, reference: Reference, surveyed: Mapping[str, list[Distance]] | None = None) -> None:
        self._reference, self._tolerances = reference, dict(surveyed or {})

    def _measured(self, case: Case, n: int, error: Distance, known: Distance) -> Distance:
        """Output `n`'s tolerance on this very draw, or as much of it as the error needs."""
        for tolerances in _widening(self._reference, case):
            if error.within(known.widened_to(tolerances[n])):
                break
        if _speaks_for_other_draws(case):
            self._tolerances.setdefault(case.distribution, tolerances)
        return known.widened_to(tolerances[n])

    def mismatch(
        self, outputs: Sequence[torch.Tensor], case: Case, calls_before: int = 0, explained: bool = True
    ) -> str | None:
        """Feedback if the outputs, which have the expected shapes and dtypes, are wrong."""
        device = self._reference.device
        if allclose := device.protocol.allclose:
            return self._allclose_mismatch(outputs, case, allclose.tolerance(device.precision, calls_before))
        known = self._tolerances.get(case.distribution) or [floor(e.dtype, case.distribution) for e in case.expected]
        for n, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
            error, tolerance = compare.distance(actual, expected, known[n].elementwise), known[n]
            # Nothing finite is rejected on the noise of another draw.
            if not error.within(tolerance) and error != compare.INFINITE:
                tolerance = self._measured(case, n, error, tolerance)
            if error.within(tolerance) or (error == INFINITE and self._is_right_in_fp32(actual, case, n)):
                continue
            if compare.is_discrete(expected.dtype) and only_on_edges(
                self._reference, case, n, actual, tolerance != EXACT
            ):
                continue
            if error != INFINITE and (self._reference.has_gradients or _choices(self._reference, case)):
                actual = with_flips_undone(self._reference, case, n, actual, tolerance)
                if (error := distance(actual, expected)).within(tolerance):
                    continue
            where = f"{self._reference.name_of(n, case)} differs on {DESCRIPTIONS[case.distribution]}. "
            if not explained:
                return where
            return where + _explain(actual, expected, error, tolerance) + self._ignored(actual, case, n, tolerance)
        return None

    def _is_right_in_fp32(self, actual: torch.Tensor, case: Case, n: int) -> bool:
        """In half precision the reference may overflow inside, as in a divisor, and give zeros."""
        if self._reference.device.dtype == torch.float32:
            return False
        exact = rerun(self._reference, case, in_true_fp32)[n].to(actual.dtype)
        return distance(actual, exact).within(floor(actual.dtype))

    def _ignored(self, actual: torch.Tensor, case: Case, n: int, tolerance: Distance) -> str:
        def matches(results: list[torch.Tensor]) -> bool:
            return distance(actual, results[n]).within(tolerance)

        return diagnosis.ignored_weights(self._reference, case, matches)

    def _allclose_mismatch(self, outputs: Sequence[torch.Tensor], case: Case, tolerance: float) -> str | None:
        for n, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
            if not compare.allclose(actual, expected, tolerance):
                name, error = self._reference.name_of(n, case), compare.distance(actual, expected).aggregate
                return f"{name} fails allclose at {tolerance:g}. Its relative L2 error is {error:.2g}."
        return None


def _explain(actual: torch.Tensor, expected: torch.Tensor, error: Distance, tolerance: Distance) -> str:
    place = diagnosis.locate(actual, expected, tolerance.elementwise)
    if error == compare.INFINITE or tolerance == EXACT:
        return place
    norm, peak = _beside(error.aggregate, tolerance.aggregate), _beside(error.elementwise, tolerance.elementwise)
    return f"Relative L2 error {norm}, largest relative error of an element {peak}. {place}"


def _beside(error: float, allowed: float) -> str:
    """With as many digits as it takes to tell them apart."""
    digits = next((n for n in range(2, 17) if f"{error:.{n}g}" != f"{allowed:.{n}g}"), 2)
    return f"{error:.{digits}g} (allowed {allowed:.{digits}g})"
