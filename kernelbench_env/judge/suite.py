"""A problem's benches: one for each of its workloads, and for the hidden sizes of `shapes: varied`."""

import contextlib
import secrets
from collections.abc import Callable

from kernelbench_env.config import ScoringSettings
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.judge.bench import Bench, Study, TimedBench
from kernelbench_env.judge.jobs import Job, Stage
from kernelbench_env.judge.reference import BadProblem, Reference, blaming_problem
from kernelbench_env.sizes import free_sizes

MOST_TIMED = 4
RESIZED, HIDDEN_SIZES, SIZE_TRIES = "resized", 2, 8


class Suite:
    """Holds the reference's weights, but no inputs or outputs."""

    def __init__(
        self,
        job: Job,
        device: Device,
        tracer: Tracer,
        settings: ScoringSettings,
        announce: Callable[[Stage], None],
        quiet: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.problem, self.device, self._has_gradients = job.problem, device, job.gradients
        announce(Stage(problem=True))
        with blaming_problem():
            first = Reference(job.problem, device, job.gradients, settings.weights == "loaded")
        references, others = [first, *map(first.at, first.workloads[1:])], list[Bench]()
        if len(references) > MOST_TIMED:
            others = sorted((Bench(each, tracer) for each in references), key=lambda bench: bench.moved_bytes)
            # The same ones in every batch and on every device, or the answers of a group could not be compared.
            places = [round(n * (len(others) - 1) / (MOST_TIMED - 1)) for n in reversed(range(MOST_TIMED))]
            references = [others.pop(place).reference for place in places]
        study = Study(tracer, settings.baseline, job.fatal_distributions, announce, quiet)
        self.timed = sorted((TimedBench(each, study) for each in references), key=lambda bench: bench.moved_bytes)
        self.stated = [*self.timed, *others]
        self.benches = list(self.stated)
        """The timed ones come first. A call names its workload by its place here."""
        if settings.shapes == "varied" and RESIZED not in job.fatal_distributions:
            announce(Stage(distribution=RESIZED, problem=True))
            self._add_hidden_sizes(self.timed[-1], tracer)
        announce(Stage())
        self.builds = list(dict.fromkeys(bench.reference.build for bench in self.benches))
        self.buffer_bytes = max(bench.buffer_bytes for bench in self.benches)
        weight_bytes = sum(build.weight_bytes for build in self.builds)
        self.runner_bytes = weight_bytes + max(bench.scratch_bytes for bench in self.benches)
        """The device memory that a runner would need for the reference itself."""
        is_random = any(build.is_random for build in self.builds)
        self.has_secrets = bool(weight_bytes) or is_random or len(self.benches) > len(self.stated)
        """Weights, other drawn values or hidden sizes. Feedback can give them away, so they serve one batch only."""

    def serves(self, job: Job) -> bool:
        return (job.problem.source, job.gradients) == (self.problem.source, self._has_gradients)

    def _add_hidden_sizes(self, stated: Bench, tracer: Tracer) -> None:
        """All the free sizes at once where the reference allows that, or else some of them, or else each alone."""
        names = free_sizes(self.problem.source)
        some = [[name for name in names if secrets.randbits(1)] for _ in range(SIZE_TRIES)]
        for chosen in filter(None, [names] * HIDDEN_SIZES + some + [[name] for name in names]):
            with contextlib.suppress(BadProblem):
                bench = Bench(stated.reference.smaller(chosen), tracer)
                alike = (bench.form, bench.changed) == (stated.form, stated.changed)
                if alike and bench.signature != stated.signature and bench.has_finite_case():
                    self.benches.append(bench)
            if len(self.benches) == len(self.stated) + HIDDEN_SIZES:
                break
