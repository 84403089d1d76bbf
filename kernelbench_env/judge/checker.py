"""Deciding whether an output is right, under either protocol."""

from collections.abc import Sequence

import torch

from kernelbench_env.judge import calibration, compare
from kernelbench_env.judge.compare import Distance
from kernelbench_env.judge.inputs import DESCRIPTIONS
from kernelbench_env.judge.reference import Case, Reference

# The noise of a smaller output is a matter of luck, and says little about the next draw's.
STEADY_ELEMENTS = 1000


class Checker:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._tolerances: dict[str, list[Distance]] = {}

    def calibrate(self, case: Case) -> list[Distance]:
        tolerances = calibration.calibrate(self._reference, case)
        if all(expected.numel() >= STEADY_ELEMENTS for expected in case.expected):
            self._tolerances.setdefault(case.distribution, tolerances)
        return tolerances

    def mismatch(self, outputs: Sequence[torch.Tensor], case: Case, calls_before: int = 0) -> str | None:
        """Feedback if the outputs, which have the expected shapes and dtypes, are wrong."""
        device = self._reference.device
        if allclose := device.protocol.allclose:
            return _allclose_mismatch(outputs, case, allclose.tolerance(device.precision, calls_before))
        known = self._tolerances.get(case.distribution) or [calibration.floor(e.dtype) for e in case.expected]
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
