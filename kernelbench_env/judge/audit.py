"""Measuring whether a problem can tell right from wrong on this device."""

from collections.abc import Callable, Iterator

import torch

from kernelbench_env.harness.buffers import tensors_in
from kernelbench_env.harness.modes import Arbitrary
from kernelbench_env.judge import checker
from kernelbench_env.judge.bench import TimedBench
from kernelbench_env.judge.compare import EXACT, Distance, distance, is_discrete, working_dtype
from kernelbench_env.judge.jobs import Stage
from kernelbench_env.judge.reference import BadProblem, Case, Reference, blaming_problem
from kernelbench_env.judge.suite import Suite
from kernelbench_env.protocols import NATIVE

# A wrong answer must miss by this many tolerances, so that its rejection does not hang on the luck of a draw.
MARGIN = 1.5
DRAWS = 2
SCALE_FAULT, SLICES = 0.1, 64
REASONS = {
    "zeros": "Zeros pass for its output",
    "mean": "A constant passes for its output",
    "stale": "The output for other inputs passes",
    "input": "Its input passes for its output",
    "scaled": f"An output that is {SCALE_FAULT:.0%} too large passes",
    "cut": "An output whose last slice is missing passes",
}
LEFT_OPEN = {
    True: "Its output holds memory that its reference never writes.",
    False: "Its answer is not unique: it depends on the order of an unsorted top k, or of ties in an unstable sort.",
}


def require_fit(suite: Suite, announce: Callable[[Stage], None]) -> None:
    """Raises BadProblem unless it is fit to train on. A wrong answer must fail at every workload that is paid."""
    for bench in suite.timed:
        if reason := _objection(bench, announce):
            raise BadProblem(reason, bench.reference.sizes)
    for untimed in suite.stated[len(suite.timed) :]:
        announce(Stage(problem=True))
        untimed.case(suite.timed[0].distributions[0])


def _objection(bench: TimedBench, announce: Callable[[Stage], None]) -> str | None:
    reference, passing = bench.reference, dict.fromkeys(REASONS)
    least_noise = float("inf")
    announce(Stage(problem=True))
    if reason := _left_open(reference):
        return reason
    for distribution in bench.distributions * DRAWS:
        if not passing:
            break
        announce(Stage(problem=True))
        other = case.expected if (case := bench.usable_case(distribution)) else None
        del case  # its inputs may be gigabytes
        if other is None or (case := bench.usable_case(distribution)) is None:
            continue
        errors: dict[str, list[Distance]] = {}
        for name, answer in trivial_answers(case, other):
            if name in passing:
                errors[name] = _errors(reference, answer, case)
            del answer
        del other
        with reference.rewound(case) as values:
            reference.device.seed(case.call_seed + 1)
            reseeded = list(
                map(distance, reference.results(reference.model(*values), values, case.changed), case.expected)
            )
        tolerances = checker.calibrate(reference, case)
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


def _left_open(reference: Reference) -> str | None:
    case = reference.run(NATIVE)
    for memory, reason in LEFT_OPEN.items():
        with blaming_problem():
            found = list(map(distance, checker.rerun(reference, case, mode=(mode := Arbitrary(memory))), case.expected))
        if mode.acted and any(error.elementwise > SCALE_FAULT for error in found):  # more than any rounding
            return reason
    return None


def trivial_answers(case: Case, other: list[torch.Tensor]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    yield "zeros", [torch.zeros((), device=e.device).expand(e.shape) for e in case.expected]
    # Of another draw: a scalar output is its own mean.
    yield "mean", [o.to(working_dtype(o.dtype)).mean().expand(o.shape) for o in other]
    yield "stale", other
    if not any(is_discrete(e.dtype) for e in case.expected):
        yield "scaled", [e * (1 + SCALE_FAULT) for e in case.expected]
    yield "cut", list(map(_without_last_slice, case.expected))
    alike = [[tensor for tensor in tensors_in(case.inputs) if tensor.shape == e.shape] for e in case.expected]
    if all(alike):
        pairs = zip(alike, case.expected, strict=True)
        yield "input", [min(inputs, key=lambda tensor: distance(tensor, e).aggregate) for inputs, e in pairs]


def _without_last_slice(output: torch.Tensor) -> torch.Tensor:
    """Of what is not zero already, as padding is."""
    flat = output.flatten().to(working_dtype(output.dtype), copy=True)
    for piece in reversed(flat.chunk(SLICES)):
        if piece.any():
            piece.zero_()
            break
    return flat.view(output.shape)


def _errors(reference: Reference, answer: list[torch.Tensor], case: Case) -> list[Distance]:
    def error(n: int) -> Distance:
        excused = is_discrete(case.expected[n].dtype) and checker.only_on_edges(reference, case, n, answer[n], False)
        return EXACT if excused else distance(answer[n], case.expected[n])

    return list(map(error, range(len(answer))))


def _within(errors: list[Distance], tolerances: list[Distance], margin: float) -> bool:
    return all(error.within(tolerance.times(margin)) for error, tolerance in zip(errors, tolerances, strict=True))
