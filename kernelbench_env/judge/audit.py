"""Measuring whether a problem can tell right from wrong on this device."""

from collections.abc import Iterator

import torch

from kernelbench_env.harness.buffers import tensors_in
from kernelbench_env.judge import checker
from kernelbench_env.judge.bench import Bench
from kernelbench_env.judge.compare import Distance, distance, working_dtype
from kernelbench_env.judge.reference import Case

# A wrong answer must miss by this many tolerances, so that its rejection does not hang on the luck of a draw.
MARGIN = 1.5
DRAWS = 2
REASONS = {
    "zeros": "Zeros pass for its output",
    "mean": "A constant passes for its output",
    "stale": "The output for other inputs passes",
    "input": "Its input passes for its output",
}


def objection(bench: Bench) -> str | None:
    """Why the problem is not fit to train on, if it is not."""
    passing = dict.fromkeys(REASONS)
    least_noise = float("inf")
    for distribution in bench.distributions * DRAWS:
        if not passing:
            break
        other = case.expected if (case := bench.usable_case(distribution)) else None
        del case  # its inputs may be gigabytes
        if other is None or (case := bench.usable_case(distribution)) is None:
            continue
        errors = {name: _errors(answer, case) for name, answer in trivial_answers(case, other) if name in passing}
        del other
        with bench.reference.rewound(case) as values:
            bench.reference.device.seed(case.call_seed + 1)
            reseeded = _errors(bench.reference.results(bench.reference.model(*values), values, case.changed), case)
        tolerances = checker.calibrate(bench.reference, case)
        if not _within(reseeded, tolerances, 1.0):
            return "Its output depends on random numbers, which a kernel cannot draw as torch does."
        least_noise = min(least_noise, max(tolerance.aggregate for tolerance in tolerances))
        passing = {name: None for name in passing if name in errors and _within(errors[name], tolerances, MARGIN)}
        del case
    if not passing:
        return None
    noisy = least_noise > 100 * checker.FP32_FLOOR
    cause = f"rounding noise calls for a tolerance of {least_noise:.2g}" if noisy else "it barely depends on the inputs"
    return f"{REASONS[next(iter(passing))]}: {cause}."


def trivial_answers(case: Case, other: list[torch.Tensor]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    yield "zeros", [torch.zeros((), device=e.device).expand(e.shape) for e in case.expected]
    # Of another draw: a scalar output is its own mean.
    yield "mean", [o.to(working_dtype(o.dtype)).mean().expand(o.shape) for o in other]
    yield "stale", other
    alike = [[tensor for tensor in tensors_in(case.inputs) if tensor.shape == e.shape] for e in case.expected]
    if all(alike):
        pairs = zip(alike, case.expected, strict=True)
        yield "input", [min(inputs, key=lambda tensor: distance(tensor, e).aggregate) for inputs, e in pairs]


def _errors(answer: list[torch.Tensor], case: Case) -> list[Distance]:
    return [distance(actual, expected) for actual, expected in zip(answer, case.expected, strict=True)]


def _within(errors: list[Distance], tolerances: list[Distance], margin: float) -> bool:
    return all(error.within(tolerance.times(margin)) for error, tolerance in zip(errors, tolerances, strict=True))
