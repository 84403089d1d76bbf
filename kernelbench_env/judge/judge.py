"""The judge of one device. It never imports or unpickles anything that came from a submission.

There is one retry, `Again`: alone, with the problem loaded afresh. It is for a measurement that is not valid, and for a
failure in which another runner may have had a part. So no verdict depends on a sibling. A submission that may have left
its weights to `load_state_dict` also comes back, but as a new job.
"""

import contextlib
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch

from kernelbench_env.errors import HostError
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.gauges import Ceilings, Lookout
from kernelbench_env.harness.messages import Start
from kernelbench_env.harness.residue import CleanState
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.judge import audit, decide, explanation, fused
from kernelbench_env.judge.collect import Batch
from kernelbench_env.judge.jobs import Again, Assignment, Fault, Job, JobOutcome, Stage
from kernelbench_env.judge.memory import Memory
from kernelbench_env.judge.plan import Offer, make_plan
from kernelbench_env.judge.reference import BadProblem
from kernelbench_env.judge.runners import BuildWanted, Disturbed, Rejected
from kernelbench_env.judge.seats import Seats
from kernelbench_env.judge.sibling import Sibling
from kernelbench_env.judge.spares import Spares
from kernelbench_env.judge.suite import Suite
from kernelbench_env.languages import language_for
from kernelbench_env.system.hardware import describe_device
from kernelbench_env.verdict import DEEP, UNTIMED, Audit, Status, Verdict

logger = logging.getLogger(__name__)

NEIGHBOUR_SECONDS = 30.0  # for which a retry waits for other work to leave the device
LOOKS = 6  # at a device with no submission on it
LULLS = 40  # of those looks, about a second: a shorter calm may be a gap between a neighbour's bursts


class Judge:
    def __init__(
        self,
        assignment: Assignment,
        probe: str,
        server: socket.socket,
        interrupt: socket.socket,
        announce: Callable[[Stage], None],
    ) -> None:
        self._core, self._settings, self._announce = assignment.core, assignment.settings, announce
        if assignment.gpu is not None and not torch.cuda.is_available():
            raise HostError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that suits the driver."
            )
        kind: Literal["cpu", "cuda"] = "cpu" if assignment.gpu is None else "cuda"
        start = Start(kind, self._settings.protocol, self._settings.precision, probe)
        self._memory = Memory(gpu=kind == "cuda")
        self._spares = Spares(server, interrupt, assignment.gpu, start, self._memory.spares)
        self._seats = Seats(self._spares, self._memory)
        self._suite: Suite | None = None
        self._crowded_since = math.inf
        self._spares.replenish(warm=True)
        self.device = Device(kind, self._settings.protocol, self._settings.precision)
        self._tracer = Tracer(probe, self.device)
        self.device.warm_libraries()
        self._spares.retire(self._spares.take())  # shows that runners start, and how they are confined
        if self.device.is_gpu:
            fused.module()  # now, or a failure would be blamed on the first problem
            self._seats.try_ipc()
        with self._spares.quiet():
            self._ceilings, self._lookout = Ceilings.measure(self.device), Lookout(self.device)
        self._spares.replenish(warm=True)
        # One that was named is not loaded: another package's may be out of a confined judge's sight.
        language = self._settings.language or language_for(self._settings, self.device.is_gpu).name
        described = describe_device(language, 0 if self.device.is_gpu else None)
        self.info = described.model_copy(update={"confinement": self._spares.layers})
        os.sched_setaffinity(0, {assignment.core})
        self._clean_state = CleanState()

    def grade(self, jobs: Sequence[Job]) -> list[JobOutcome]:
        """Outcomes for the first of these siblings, as many as fit."""
        batch, again = Batch(self._spares, self._seats, self._lookout, self._core), jobs[0].again
        with batch.stage("reference"):
            if again:
                self._suite = None
                self._is_left_alone(NEIGHBOUR_SECONDS)
            suite = self._prepare(jobs[0])
        if suite.has_secrets:
            self._suite = None
        offers = [Offer(bench.distributions, bench.probes) for bench in suite.timed]
        timed_calls = 0 if jobs[0].depth in UNTIMED else self._settings.timed_calls
        plan = make_plan(self.device.protocol, offers, len(suite.benches), timed_calls)
        with contextlib.ExitStack() as stack:
            stack.callback(self._seats.clear)
            batch.seat(suite, jobs, plan)
            self._announce(Stage(submission=True))
            shortage = None
            try:
                batch.collect()
            except (torch.OutOfMemoryError, HostError) as error:
                shortage = error.with_traceback(None)
            # Also when nothing ran short, so that a hoarder's verdict does not depend on what else needed memory.
            if shortage or self._memory.is_full():
                if not again:
                    return [Again("the judge ran short of memory or runners")] * len(batch.siblings)
                if self._seats.clear_and_find_hoarder():
                    feedback = f"Out of memory: it took more than its {self._seats.allowance >> 30} GiB of the device."
                    return [Verdict(status=Status.RUNTIME_ERROR, feedback=feedback)]
                if shortage:
                    raise shortage
        outcomes = [self._outcome(sibling, batch, suite) for sibling in batch.siblings]
        if jobs[0].depth in DEEP and isinstance(verdict := outcomes[0], Verdict):  # which comes alone
            findings = explanation.findings(verdict, batch.siblings[0], suite, self._spares, self._settings.protocol)
            return [verdict.model_copy(update={"findings": findings})]
        return outcomes

    def audit(self, job: Job) -> Audit:
        found: dict[str, Any] = {"device": self.info.name, "precision": self._settings.precision}
        try:
            self._spares.await_ends()
            suite = self._prepare(job)
            with self._spares.quiet():
                found |= {"reference_ms": suite.timed[-1].measure_alone(), "data_bytes": suite.timed[-1].data_bytes}
            in_order = sorted(suite.stated, key=lambda bench: bench.reference.workloads.index(bench.reference.sizes))
            found["signatures"] = tuple(bench.signature for bench in in_order)
            audit.require_fit(suite, self._announce)
            self._memory.allowance(suite.runner_bytes + suite.buffer_bytes * self._memory.ipc)
        except BadProblem as error:
            return Audit(trainable=False, reason=str(error), **found)
        return Audit(trainable=True, **found)

    def _prepare(self, job: Job) -> Suite:
        if self._suite is not None and self._suite.serves(job):
            return self._suite
        self._suite = None
        self._clean_state.restore()
        if self._settings.baseline != "eager":
            torch.compiler.reset()
        self._memory.give_back()
        load = partial(Suite, job, self.device, self._tracer, self._settings, self._announce, self._spares.quiet)
        # Where memory allows, the last batch's runners end while the new problem loads.
        if self._memory.is_mostly_free():
            with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
                self._suite = load()
                return self._suite
            self._memory.give_back()
        self._spares.await_ends()
        try:
            self._suite = load()
        except (torch.OutOfMemoryError, MemoryError):
            raise self._memory.no_room() from None
        return self._suite

    def _outcome(self, sibling: Sibling, batch: Batch, suite: Suite) -> JobOutcome:
        failure, again, count = sibling.failure, sibling.job.again, len(batch.siblings)
        found: dict[str, Any] = {"own_work": sibling.own_work, "launched": sibling.runner.launched}
        found["stage_seconds"] = {name: seconds / count for name, seconds in batch.stages.items()}
        if isinstance(failure, Rejected):
            if (failure.short_of_memory and not again) or (failure.status is Status.TIMEOUT and count > 1):
                return Again(f"it ended in {failure.status} beside other runners")
            if sibling.wants_weights:
                return Again("it may leave its weights to load_state_dict", loads_weights=True)
            feedback = explanation.where_it_failed(sibling, suite, failure.status) + failure.feedback
            return Verdict(status=failure.status, feedback=feedback, values=sibling.wrong_values, **found)
        if isinstance(failure, BuildWanted):
            return failure.need
        if isinstance(failure, Disturbed):
            return Fault(failure.feedback, if_repeated=failure.status)
        if failure:
            return Fault(str(failure), shortage=True)
        if (depth := sibling.job.depth) in UNTIMED:
            feedback = "It passed every check. It was not timed."
            return Verdict(status=Status.CORRECT, depth=depth, feedback=feedback, **found)
        evidence, named = batch.evidence(sibling, self._ceilings)
        crowded = decide.was_crowded(evidence.looks)
        if not again and not decide.is_valid(evidence):
            return Again("other work shared the device" if crowded else "the clocks disagreed")
        if not crowded:  # a runner can make the clocks disagree, so the judge's then counts
            self._crowded_since = math.inf
            verdict = decide.decide(evidence, **named, **found)
            advice = explanation.where_torch_does_all(sibling)
            advice += explanation.what_limits(verdict, sibling, suite, self._ceilings)
            return verdict.model_copy(update={"feedback": verdict.feedback + advice})
        # A frozen runner can have left work on a GPU, though not on a CPU. Such work has ended with it.
        if self.device.is_gpu and all(self._is_left_alone(0.0) for _ in range(LULLS)):
            feedback = "It left work running on the device between its calls."
            return Verdict(status=Status.RUNTIME_ERROR, feedback=feedback, **found)
        feedback = "Another process kept using the scoring device, so no time could be trusted."
        logger.warning("A submission to %s is unscored. %s", sibling.job.problem.id, feedback)
        return Verdict(status=Status.UNSCORED, feedback=feedback, stage_seconds=found["stage_seconds"])

    def _is_left_alone(self, seconds: float) -> bool:
        """Waits that long for other work to end, unless it has outlasted such a wait before."""
        self._crowded_since = min(self._crowded_since, time.monotonic())
        with self._spares.quiet():
            while decide.was_crowded([self._lookout.look() for _ in range(LOOKS)]):
                if time.monotonic() >= self._crowded_since + seconds:
                    return False
                time.sleep(0.1)
        self._crowded_since = math.inf
        return True
