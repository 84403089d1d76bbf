"""A problem made ready on the device: everything about it that does not depend on the submission."""

import contextlib
import secrets
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelbench_env.config import ScoringSettings
from kernelbench_env.harness import weights
from kernelbench_env.harness.buffers import lay_out, span, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.gauges import Ceilings
from kernelbench_env.harness.messages import Profile, Slot
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.judge import probes
from kernelbench_env.judge.checker import has_steady_infinities, survey
from kernelbench_env.judge.compare import Distance, not_finite
from kernelbench_env.judge.jobs import Job, Stage
from kernelbench_env.judge.own_speed import suits_serial
from kernelbench_env.judge.plan import Planned
from kernelbench_env.judge.reference import BadProblem, Case, Reference, Sizes, blaming_problem
from kernelbench_env.protocols import NATIVE, SHIFTED, WIDEST
from kernelbench_env.sizes import free_sizes

RESIZED, OTHER_SIZES, SIZE_TRIES = "resized", 2, 8
DRAWS_FOR_A_FINITE_OUTPUT = 8


class Bench:
    """Holds the reference's weights between submissions, but no inputs or outputs."""

    def __init__(
        self,
        job: Job,
        device: Device,
        tracer: Tracer,
        settings: ScoringSettings,
        announce: Callable[[Stage], None],
        quiet: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.problem, self._tracer = job.problem, tracer
        self.distributions: list[str] = []
        self._compiled: Callable[..., Any] | None = None
        self._may_hold: set[str] = set()
        self.probes: list[str] = []
        """Further distributions, on which a submission is checked once, and not timed."""
        self.tolerances: dict[str, list[Distance]] = {}
        self.harness_ms: float | None = None
        """What a round takes beyond its call, once a runner has rehearsed it."""
        announce(Stage(problem=True))
        with blaming_problem():
            self.reference = Reference(job.problem, device)
            self._survey(first := self.reference.run(NATIVE))
        if settings.baseline != "eager":
            with quiet(), blaming_problem():
                self._compile(first, only_if_faster=settings.baseline == "fastest")
        del first
        times = []
        for distribution in device.protocol.distributions:
            # Where NaN belongs in the output, it would also hide inputs that are outside the reference's domain.
            if distribution in job.fatal_distributions or ("nan" in self._may_hold and distribution != NATIVE):
                continue
            announce(Stage(distribution=distribution, problem=True))
            if case := self.usable_case(distribution):
                times.append(self.baseline_ms(case))
                self.distributions.append(distribution)
            del case
        for probe in self._wanted_probes:
            if probe not in job.fatal_distributions and "nan" not in self._may_hold:
                announce(Stage(distribution=probe, problem=True))
                self.probes += [probe] * self._can_probe(probe)
        self.other_sizes: list[Sizes] = []
        if times and settings.shapes == "varied" and RESIZED not in job.fatal_distributions:
            announce(Stage(distribution=RESIZED, problem=True))
            self._find_other_sizes()
        announce(Stage())
        if not times:
            raise BadProblem("Its reference's output is not finite.")
        self.distributions = list(dict.fromkeys(self.distributions))
        self.alone_ms = statistics.median(times)
        """The baseline's time, roughly: runners may have been starting."""

    def measure_alone(self) -> float:
        return statistics.median(self.baseline_ms(self.finite_case(each)) for each in self.distributions)

    def case(self, call: Planned) -> Case | None:
        """None only if the reference refuses the call's sizes."""
        if call.sizes:
            return self.resized_case(call.sizes)
        if call.distribution == WIDEST:
            return self.usable_case(WIDEST) or self.finite_case(SHIFTED)
        return self.finite_case(call.distribution)

    def finite_case(self, distribution: str) -> Case:
        for name in (distribution, self.distributions[-1]):
            for _ in range(DRAWS_FOR_A_FINITE_OUTPUT):
                if case := self.usable_case(name):
                    return case
        raise BadProblem("Its reference's output is not finite.")

    def usable_case(self, distribution: str) -> Case | None:
        """None if the reference refuses this draw, or its output is not finite where that of the problem's own is."""
        try:
            with blaming_problem():
                case = self.reference.run(distribution)
        except BadProblem:
            if distribution == NATIVE:
                raise
            return None
        if (self._lay_out(case)[0], case.form, case.changed) != (self._slots, self.form, self.changed):
            raise BadProblem("The shapes of its inputs or outputs change between draws.")
        if not_finite(case.expected) <= self._may_hold:
            return case
        self.reference.forget(case)
        return None

    def resized_case(self, sizes: Sizes) -> Case | None:
        """None if the reference refuses these sizes, or they do not fit the buffer."""
        state = self.reference.state()
        with contextlib.suppress(BadProblem), blaming_problem():
            case = self.reference.run(self.distributions[0], sizes)
            slots, needed = self._lay_out(case)
            fits = slots != self._slots and needed <= self.buffer_bytes and not_finite(case.expected) <= self._may_hold
            if fits and (case.form, case.changed) == (self.form, self.changed):
                return case
        self.reference.restore(state)
        return None

    def slots(self, case: Case) -> tuple[list[Slot], tuple[Slot, ...]]:
        """Of its inputs, and of its outputs."""
        slots, count = self._lay_out(case)[0] if case.sizes else self._slots, len(tensors_in(case.inputs))
        return slots[:count], tuple(slots[count:])

    def _find_other_sizes(self) -> None:
        """All the free sizes at once where the reference allows that, or else some of them, or else each alone."""
        names = free_sizes(self.problem.source)
        some = [[name for name in names if secrets.randbits(1)] for _ in range(SIZE_TRIES)]
        for chosen in filter(None, [names] * OTHER_SIZES + some + [[name] for name in names]):
            if self.resized_case(sizes := self.reference.smaller(chosen)):
                self.other_sizes.append(sizes)
            if len(self.other_sizes) == OTHER_SIZES:
                break

    def limit_ms(self, ceilings: Ceilings) -> float:
        return ceilings.limit_ms(self._moved_bytes, self.reference.steps or (), self._input_bytes)

    def baseline_ms(self, case: Case) -> float:
        return case.ms if self._compiled is None else self.reference.time_again(self._compiled, case)

    def profile(self, case: Case) -> tuple[Profile, float]:
        """Of the reference in eager mode, whose operators set the prices, and the baseline's time in the same terms."""
        profiles = []
        for model in [self.reference.model] if self._compiled is None else [self.reference.model, self._compiled]:
            with self.reference.rewound(case) as values:
                profiles.append(self._tracer.profile(model, values, case.call_seed, self.is_profiled_serially))
        return profiles[0], profiles[-1].total_ms

    def _survey(self, case: Case) -> None:
        reference, inputs = self.reference, tensors_in(case.inputs)
        self.form, self.changed = case.form, case.changed
        self._slots, self.buffer_bytes = self._lay_out(case)
        self.data_bytes = sum(min(t.nbytes, span(t).nbytes) for t in (*inputs, *case.expected))
        self.output_elements = sum(t.numel() for t in case.expected)
        self._weight_bytes = sum(weight.nbytes for weight in weights.tensors_of(reference.model).values())
        self._moved_bytes = self.data_bytes + self._weight_bytes
        largest = max((t for t in inputs if t.is_floating_point()), key=torch.Tensor.numel, default=None)
        self._input_bytes = reference.device.dtype.itemsize if largest is None else largest.itemsize
        with reference.rewound(case) as values, self._measuring_memory():
            work, profile = self._tracer.call(reference.model, values, case.call_seed, "profile")[2:]
        assert work is not None and profile is not None
        self.work, reference.steps = work, profile.steps
        self.is_profiled_serially = reference.device.is_gpu and suits_serial(profile)
        self._wanted_probes = probes.fitting(profile.steps) if reference.device.protocol.probes_reductions else ()
        if reference.device.protocol.allclose:
            return
        if kinds := not_finite(case.expected):
            self._may_hold = kinds if has_steady_infinities(reference, case) else set()
        else:
            # Calibrating is the judge's greatest need for memory. Done now, torch's allocator holds on to enough.
            self.tolerances = survey(reference, case)

    def _lay_out(self, case: Case) -> tuple[list[Slot], int]:
        updated = len(case.changed) * self.reference.device.protocol.protects_inputs
        return lay_out(tensors_in(case.inputs), case.expected[: len(case.expected) - updated])

    def _can_probe(self, distribution: str) -> bool:
        case = self.usable_case(distribution)
        with blaming_problem():
            return case is not None and probes.is_fair(self.reference, case)

    @contextlib.contextmanager
    def _measuring_memory(self) -> Iterator[None]:
        """Sets `runner_bytes`, the device memory that a runner would need for the reference itself."""
        self.runner_bytes = self._weight_bytes
        if not self.reference.device.is_gpu:
            yield
            return
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        self.runner_bytes += torch.cuda.max_memory_allocated() - before

    def _compile(self, case: Case, only_if_faster: bool) -> None:
        torch.compiler.reset()
        compiled = torch.compile(self.reference.model)
        try:
            compiled_ms = min(self.reference.time_again(compiled, case) for _ in range(5))
        except Exception:
            if only_if_faster:
                return
            raise
        eager_ms = min(self.reference.time_again(self.reference.model, case) for _ in range(5))
        if not only_if_faster or compiled_ms < eager_ms:
            self._compiled = compiled
