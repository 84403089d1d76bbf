"""One workload made ready on the device: everything about it that does not depend on the submission."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelbench_env.harness.buffers import lay_out, span, tensors_in
from kernelbench_env.harness.gauges import Ceilings
from kernelbench_env.harness.messages import Profile, Slot, Watch
from kernelbench_env.harness.signature import signature
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.judge import probes
from kernelbench_env.judge.checker import has_steady_infinities, survey
from kernelbench_env.judge.compare import Distance, not_finite
from kernelbench_env.judge.jobs import Stage
from kernelbench_env.judge.own_speed import suits_serial
from kernelbench_env.judge.reference import BadProblem, Case, Reference, blaming_problem
from kernelbench_env.protocols import NATIVE, SHIFTED, WIDEST
from kernelbench_env.verdict import Baseline

DRAWS_FOR_A_FINITE_OUTPUT = 8


class Bench:
    """Enough to check a submission on it, and to see whether its own kernels did any of the work."""

    _WATCH: Watch = "trace"

    def __init__(self, reference: Reference, tracer: Tracer) -> None:
        self.reference, self._tracer = reference, tracer
        self.tolerances: dict[str, list[Distance]] = {}
        self._plainest = NATIVE
        self._may_hold: set[str] = set()
        with blaming_problem(reference.sizes):
            self._survey(reference.run(NATIVE))

    def case(self, distribution: str) -> Case:
        """On other inputs, if the reference refuses those."""
        if distribution == WIDEST:
            return self.usable_case(WIDEST) or self.case(SHIFTED)
        for name in (distribution, self._plainest):
            for _ in range(DRAWS_FOR_A_FINITE_OUTPUT):
                if case := self.usable_case(name):
                    return case
        raise BadProblem("Its reference's output is not finite.", self.reference.sizes)

    def has_finite_case(self) -> bool:
        return any(self.usable_case(NATIVE) for _ in range(DRAWS_FOR_A_FINITE_OUTPUT))

    def usable_case(self, distribution: str) -> Case | None:
        """None if the reference refuses this draw, or its output is not finite where that of the problem's own is."""
        # Where NaN belongs in the output, it would also hide inputs that are outside the reference's domain.
        if "nan" in self._may_hold and distribution != NATIVE:
            return None
        try:
            with blaming_problem(self.reference.sizes):
                case = self.reference.run(distribution)
        except BadProblem:
            if distribution == NATIVE:
                raise
            return None
        slots = [*self.input_slots, *self.output_slots]
        if (self._lay_out(case)[0], case.form, case.changed) != (slots, self.form, self.changed):
            raise BadProblem("The shapes of its inputs or outputs change between draws.", self.reference.sizes)
        if not_finite(case.expected) <= self._may_hold:
            return case
        self.reference.forget(case)
        return None

    def _survey(self, case: Case) -> None:
        reference, inputs = self.reference, tensors_in(case.inputs)
        self.form, self.changed = case.form, case.changed
        self.signature = signature(case.inputs[:-1] if reference.has_gradients else case.inputs)
        slots, self.buffer_bytes = self._lay_out(case)
        self.input_slots, self.output_slots = slots[: len(inputs)], tuple(slots[len(inputs) :])
        self.data_bytes = sum(min(t.nbytes, span(t).nbytes) for t in (*inputs, *case.expected))
        self.moved_bytes = self.data_bytes + reference.build.weight_bytes
        self.output_elements = sum(t.numel() for t in case.expected)
        with reference.rewound(case) as values, self._measuring_scratch():
            work, profile = self._tracer.call(reference.model, values, case.call_seed, self._WATCH)[2:]
        assert work is not None
        self.work, self._profile, reference.steps = work, profile, profile.steps if profile else None
        self._is_finite = not (kinds := not_finite(case.expected))
        if kinds and not reference.device.protocol.allclose and has_steady_infinities(reference, case):
            self._may_hold = kinds

    @contextlib.contextmanager
    def _measuring_scratch(self) -> Iterator[None]:
        self.scratch_bytes = 0
        if not self.reference.device.is_gpu:
            yield
            return
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        self.scratch_bytes = torch.cuda.max_memory_allocated() - before

    def _lay_out(self, case: Case) -> tuple[list[Slot], int]:
        updated = len(case.changed) * self.reference.device.protocol.protects_inputs
        return lay_out(tensors_in(case.inputs), case.expected[: len(case.expected) - updated])


class Study(NamedTuple):
    """What it takes to get a workload ready for timing."""

    tracer: Tracer
    baseline: Baseline
    fatal_distributions: frozenset[str]
    announce: Callable[[Stage], None]
    quiet: Callable[[], contextlib.AbstractContextManager[None]]


class TimedBench(Bench):
    """Also enough to time a submission, and to share that time out."""

    _WATCH = "profile"

    def __init__(self, reference: Reference, study: Study) -> None:
        self._study = study
        self._compiled: Callable[..., Any] | None = None
        self.distributions: list[str] = []
        self.probes: list[str] = []
        """Further distributions, on which a submission is checked once, and not timed."""
        self.harness_ms: float | None = None
        """What a round takes beyond its call, once a runner has rehearsed it."""
        study.announce(Stage(problem=True))
        super().__init__(reference, study.tracer)
        times = []
        for distribution in self._not_fatal(reference.device.protocol.distributions):
            if case := self.usable_case(distribution):
                times.append(self.baseline_ms(case))
                self.distributions.append(distribution)
            del case
        for probe in self._not_fatal(self._wanted_probes):
            with blaming_problem(reference.sizes):
                self.probes += [probe] * probes.suits(reference, probe, self.usable_case)
        if not times:
            raise BadProblem("Its reference's output is not finite.", reference.sizes)
        self.distributions = list(dict.fromkeys(self.distributions))
        self._plainest = self.distributions[-1]
        self.alone_ms = statistics.median(times)
        """The baseline's time, roughly: runners may have been starting."""

    def measure_alone(self) -> float:
        return statistics.median(self.baseline_ms(self.case(each)) for each in self.distributions)

    def limit_ms(self, ceilings: Ceilings) -> float:
        return ceilings.limit_ms(self.moved_bytes, self.reference.steps or (), self._input_bytes)

    def baseline_ms(self, case: Case) -> float:
        return case.ms if self._compiled is None else self.reference.time_again(self._compiled, case)

    def profile(self, case: Case) -> tuple[Profile, float]:
        """Of the reference in eager mode, whose operators set the prices, and the baseline's time in the same terms."""
        profiles = []
        for model in [self.reference.model] if self._compiled is None else [self.reference.model, self._compiled]:
            with self.reference.rewound(case) as values:
                profiles.append(self._tracer.profile(model, values, case.call_seed, self.is_profiled_serially))
        return profiles[0], profiles[-1].total_ms

    def _not_fatal(self, distributions: tuple[str, ...]) -> Iterator[str]:
        for distribution in distributions:
            if distribution not in self._study.fatal_distributions:
                self._study.announce(Stage(distribution=distribution, problem=True))
                yield distribution

    def _survey(self, case: Case) -> None:
        super()._survey(case)
        reference, protocol = self.reference, self.reference.device.protocol
        floats = (t for t in tensors_in(case.inputs) if t.is_floating_point())
        largest = max(floats, key=torch.Tensor.numel, default=None)
        self._input_bytes = reference.device.dtype.itemsize if largest is None else largest.itemsize
        profile = self._profile
        assert profile is not None
        self.is_profiled_serially = reference.device.is_gpu and suits_serial(profile)
        self._wanted_probes = probes.fitting(profile.steps) if protocol.probes_reductions else ()
        if self._is_finite and not protocol.allclose:
            # Calibrating is the judge's greatest need for memory. Done now, torch's allocator holds on to enough.
            self.tolerances = survey(reference, case)
        if self._study.baseline != "eager":
            with self._study.quiet():
                self._compile(case, only_if_faster=self._study.baseline == "fastest")

    def _compile(self, case: Case, only_if_faster: bool) -> None:
        compiled = self.reference.compiled()
        try:
            compiled_ms = min(self.reference.time_again(compiled, case) for _ in range(5))
        except Exception:
            if only_if_faster:
                return
            raise
        eager_ms = min(self.reference.time_again(self.reference.model, case) for _ in range(5))
        if not only_if_faster or compiled_ms < eager_ms:
            self._compiled = compiled
