"""The judge of one device. It never imports or unpickles anything that came from a submission."""

import contextlib
import logging
import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from kernelbench_env.errors import HostError
from kernelbench_env.hardware import describe_device
from kernelbench_env.harness import driver
from kernelbench_env.harness.buffers import SharedBuffer
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.messages import Attach, Start
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.judge import audit, fused
from kernelbench_env.judge.bench import Bench, Ceilings
from kernelbench_env.judge.jobs import Assignment, Job, Stage
from kernelbench_env.judge.memory import HEADROOM_BYTES, Memory
from kernelbench_env.judge.neighbours import Neighbours, has_gap
from kernelbench_env.judge.pay import Pay
from kernelbench_env.judge.reference import BadProblem
from kernelbench_env.judge.runners import Rejected, RunnerProcess
from kernelbench_env.judge.schedule import Schedule, can_repeat, with_more_references
from kernelbench_env.judge.spares import Spares
from kernelbench_env.judge.timing import DISTURBED, Pair, Rehearsal, Timing, disputed, disturbed, settle, upper_quartile
from kernelbench_env.judge.trial import MOST_COOLINGS, Prices, Trial
from kernelbench_env.languages import language_for
from kernelbench_env.verdict import Audit, DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

# How long siblings share a rehearsal and the reference's profiles. A CPU's speed drifts too fast for that.
SHARED_REHEARSAL_SECONDS = {"cuda": 10.0, "cpu": 0.0}
# After these, a look for neighbours also serves the next verdict, which could not look until this runner had ended.
LEAVES_DEVICE_IDLE = (Status.CORRECT, Status.WRONG, Status.NO_KERNEL)
SHORT_OF_MEMORY = re.compile("out of memory|alloc", re.IGNORECASE)


class Judge:
    def __init__(
        self,
        assignment: Assignment,
        probe: str,
        server: socket.socket,
        interrupt: socket.socket,
        announce: Callable[[Stage], None],
    ) -> None:
        self._assignment, self._settings = assignment, assignment.settings
        self._announce = announce
        if assignment.gpu is not None and not torch.cuda.is_available():
            raise HostError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that suits the driver."
            )
        kind: Literal["cpu", "cuda"] = "cpu" if assignment.gpu is None else "cuda"
        start = Start(kind, self._settings.protocol, self._settings.precision, probe)
        self._memory = Memory(gpu=kind == "cuda")
        self._spares = Spares(server, interrupt, assignment.gpu, start, self._memory.spares)
        self._runner: RunnerProcess | None = None
        self._bench: Bench | None = None
        self._allowance = 0
        self._prices: Prices = {}
        self._rehearsal: Rehearsal | None = None
        self._rehearsed_at = 0.0
        self._coolings: deque[float] = deque(maxlen=MOST_COOLINGS)
        self._neighbours = Neighbours(self._has_gap)
        self._spares.replenish()
        self.device = Device(kind, self._settings.protocol, self._settings.precision)
        self._tracer = Tracer(probe, self.device)
        self.device.warm_libraries()
        if self.device.is_gpu:
            fused.module()  # now, or a failure would be blamed on the first problem
        self._spares.take().close()  # shows that runners start, and how they are confined
        self._memory.ipc = self.device.is_gpu and self._ipc_works()
        self._spares.pause()
        self._idle_ms = self.device.idle_ms()
        self._ceilings = Ceilings.measure(self.device)
        self._spares.replenish()
        self.info = self._describe()
        os.sched_setaffinity(0, {assignment.core})

    def grade(self, job: Job) -> Verdict:
        """Once more if another process, the host or the verdict before may have had a part in the outcome."""
        stages: dict[str, float] = {}
        for _ in range(2):
            with _stopwatch(stages, "start"):
                watched = self.device.is_gpu and self._neighbours.wait()
            verdict, doubted = self._grade(job, stages)
            if watched and not doubted and verdict.status in LEAVES_DEVICE_IDLE:
                with _stopwatch(stages, "end"):
                    doubted = self._neighbours.are_busy() and verdict.status is Status.CORRECT
            if not doubted:
                break
            self._clear_device()
            self._announce(Stage())
        return verdict.model_copy(update={"stage_seconds": stages})

    def _grade(self, job: Job, stages: dict[str, float]) -> tuple[Verdict, bool]:
        """Also whether its times are in doubt, or it ran out of memory beside a sibling's runner."""
        with _stopwatch(stages, "reference"):
            bench = self.prepare(job)
        with _stopwatch(stages, "start"):
            if not (crowded := self._spares.has_retiree):
                self._allowance = self._memory.allowance()
            trial = Trial(bench, self._attach(self._memory.buffer), self._memory.buffer, job.run_timeout)
            earlier, rehearsal = self._rehearsal, self._rehearse(trial)
        self._announce(Stage(submission=True))
        fields: dict[str, Any]
        try:
            with self._blaming_hoarder():
                with _stopwatch(stages, "check"):
                    self._warm_up(trial, job)
                profiled, left = self.device.protocol.needs_own_work, trial.seconds_left
                launch_bound = profiled and self.device.is_gpu and bench.is_launch_bound(rehearsal.alone_ms)
                schedule = Schedule(self.device.kind, left, job.run_timeout - left, launch_bound, profiled)
                pay = self._time_and_profile(trial, job, schedule, rehearsal, stages)
                with _stopwatch(stages, "time"):
                    again = self._spell_has_passed(trial, schedule.pairs, rehearsal)
                if again:
                    schedule.pairs, self._prices = [], {}
                    pay = self._time_and_profile(trial, job, schedule, rehearsal, stages)
                with _stopwatch(stages, "time"):
                    pairs = self._time_further(trial, job, schedule, rehearsal, pay)
                    timing, doubted = self._settle(trial, schedule, pairs, rehearsal, shared=rehearsal is earlier)
                fields = pay.fields(timing, bench)
        except Rejected as rejected:
            fields = {"status": rejected.status, "feedback": rejected.feedback}
            doubted = crowded and self.device.is_gpu and bool(SHORT_OF_MEMORY.search(rejected.feedback))
        return Verdict(**fields, own_work=trial.own_work, launched=trial.launched), doubted

    def audit(self, job: Job) -> Audit:
        reference_ms = data_bytes = None
        try:
            self._spares.pause()
            bench = self.prepare(job)
            reference_ms, data_bytes = bench.alone_ms, bench.data_bytes
            reason = audit.objection(bench, self._announce)
            self._memory.allowance()
        except BadProblem as error:
            reason = str(error)
        return Audit(
            trainable=reason is None,
            reason=reason or "",
            device=self.info.name,
            precision=self._settings.precision,
            reference_ms=reference_ms,
            data_bytes=data_bytes,
        )

    def release_runner(self) -> None:
        self._retire_runner(self._runner is not None and self._memory.make_room_for_two())

    def close(self) -> None:
        self._end_runner()
        self._spares.close()

    def _retire_runner(self, has_room: bool) -> None:
        """Where there is room, its end overlaps the next runner's first calls, which are not timed."""
        self._spares.resume()
        if self._runner is not None and has_room:
            runner, self._runner = self._runner, None
            self._spares.retire(runner)
        self._end_runner()

    def _end_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            self._spares.resume()
            runner.close()

    def _clear_device(self) -> None:
        self._end_runner()
        self._spares.pause()

    def _has_gap(self) -> bool:
        """Of a neighbour's making, and not a runner's."""
        if not has_gap():
            return False
        self._clear_device()
        if found := has_gap():
            self._rehearsal = None
        return found

    def _rehearse(self, trial: Trial) -> Rehearsal:
        age = time.monotonic() - self._rehearsed_at
        if self._rehearsal is None or age >= SHARED_REHEARSAL_SECONDS[self.device.kind]:
            self._spares.pause()
            self._rehearsal, self._rehearsed_at = trial.rehearse(self._idle_ms, self._coolings), time.monotonic()
            self._prices = {}
        return self._rehearsal

    def _warm_up(self, trial: Trial, job: Job) -> None:
        assert job.code is not None
        trial.load(job.code, job.extensions, job.compiled, meanwhile=self._spares.replenish)
        trial.check(once_tuned=self._spares.resume)
        self._spares.pause()

    def _time(self, trial: Trial, job: Job, schedule: Schedule, rehearsal: Rehearsal) -> None:
        """One stint."""
        started = time.monotonic()
        if schedule.pairs and schedule.changes_runners:
            self._expel_runner_if_full()
            self._retire_runner(self._memory.has_room_for_all_runners_again())
            self._memory.change_buffer()  # where the inputs lie can change a kernel's time by 2%
            trial.move_to(self._attach(self._memory.buffer), self._memory.buffer)
            self._warm_up(trial, job)
        stint = trial.time(rehearsal, schedule.stint_seconds)
        schedule.record(stint, time.monotonic() - started)

    def _time_and_profile(
        self, trial: Trial, job: Job, schedule: Schedule, rehearsal: Rehearsal, stages: dict[str, float]
    ) -> Pay:
        with _stopwatch(stages, "time"):
            self._time(trial, job, schedule, rehearsal)
        with _stopwatch(stages, "profile"):
            profiled = self.device.protocol.needs_own_work
            comparisons = trial.compare_profiles(schedule.pairs, self._prices) if profiled else []
        pay = Pay(job, self.device, self._ceilings, comparisons)
        # Where the host limits the reference too, its slow spells cancel in each pair.
        if comparisons and self.device.is_gpu and not schedule.launch_bound:
            schedule.busy = pay.busy(self._idle_ms)
        return pay

    def _time_further(self, trial: Trial, job: Job, schedule: Schedule, rehearsal: Rehearsal, pay: Pay) -> list[Pair]:
        """All the pairs, once more calls would not change the pay or there is no time for them."""
        while schedule.goes_on and pay.wants_more_calls(settle(schedule.pairs, rehearsal, 0.0, schedule.busy)):
            self._time(trial, job, schedule, rehearsal)
        pairs = schedule.pairs
        wanted = schedule.ends_with_reference and not disturbed(pairs, rehearsal.alone_ms)
        if wanted and pay.follows_clock(settle(pairs, rehearsal, 0.0, schedule.busy)):
            return with_more_references(pairs, trial.reference_ms)
        return pairs

    def _spell_has_passed(self, trial: Trial, pairs: list[Pair], rehearsal: Rehearsal) -> bool:
        """Whether the reference was slowed and has recovered beside the runner, which can then be timed again."""
        slowed = disturbed(pairs, rehearsal.alone_ms) and can_repeat(pairs, trial.seconds_left)
        return slowed and trial.look() <= DISTURBED * rehearsal.alone_ms

    def _settle(
        self, trial: Trial, schedule: Schedule, pairs: list[Pair], rehearsal: Rehearsal, shared: bool
    ) -> tuple[Timing, bool]:
        """Also whether a sibling's rehearsal overruled the submission's time, or any overruled the reference's.

        A reference that recovers once the runner is gone was slowed by the submission, or by a spell on the host that
        slowed the submission too. Only repetition tells which.
        """
        if disturbed(pairs, rehearsal.alone_ms):
            self._prices = {}
            self._expel_runner()
            rehearsal = trial.second_look(pairs, rehearsal)
        timing = settle(pairs, rehearsal, trial.least_ms(rehearsal, self._ceilings), schedule.busy)
        doubted = disturbed(pairs, rehearsal.alone_ms) or (shared and disputed(pairs, rehearsal, schedule.busy))
        # A launch-bound reference's usual calls are often much quicker than those of a fair rehearsal.
        since_ms = upper_quartile(pair.reference_ms for pair in pairs) if schedule.launch_bound else timing.reference_ms
        if doubted or rehearsal.alone_ms - rehearsal.idle_ms > DISTURBED * since_ms:
            self._rehearsal = None
        return timing, doubted

    def prepare(self, job: Job) -> Bench:
        if self._bench is not None and self._bench.problem.digest == job.problem.digest:
            return self._bench
        self._bench = self._rehearsal = None
        self._memory.give_back()
        # Where memory allows, the last runner ends while the new problem's untimed work is done.
        if self._memory.is_mostly_free():
            with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
                return self._load(job)
            self._memory.give_back()
        self._vacate()
        try:
            return self._load(job)
        except (torch.OutOfMemoryError, MemoryError):
            raise self._memory.no_room() from None

    def _load(self, job: Job) -> Bench:
        bench = Bench(job, self.device, self._tracer, self._settings, self._announce, self._vacate)
        self._memory.reserve(bench.buffer_bytes, bench.runner_bytes)
        self._bench = bench
        return bench

    def _vacate(self) -> None:
        self._spares.pause()
        self._memory.release()

    @contextlib.contextmanager
    def _blaming_hoarder(self) -> Iterator[None]:
        """Torch's allocator holds a runner to its allowance, but `cudaMalloc` does not."""
        try:
            yield
        except (torch.OutOfMemoryError, HostError):
            self._expel_runner()
            raise
        # Also when nothing ran short, so that the verdict does not depend on what else needed memory just then.
        except Rejected as rejected:
            if rejected.status is not Status.CHEATED:
                self._expel_runner_if_full()
            raise
        self._expel_runner_if_full()

    def _expel_runner_if_full(self) -> None:
        if self._memory.is_full():
            self._expel_runner()

    def _expel_runner(self) -> None:
        """Clears the device. Raises Rejected if the runner's end frees more memory than it was allowed."""
        self._spares.pause()
        before = self._memory.foreign_bytes()
        self._clear_device()
        if before - self._memory.foreign_bytes() > self._allowance + (1 << 30):
            feedback = f"Out of memory: it took more than its {self._allowance / 2**30:.1f} GiB of the device."
            raise Rejected(Status.RUNTIME_ERROR, feedback) from None

    def _attach(self, buffer: SharedBuffer) -> RunnerProcess:
        runner = self._runner = self._spares.take()
        runner.make_quiet = self._spares.pause
        descriptors = [] if buffer.descriptor is None else [buffer.descriptor]
        runner.send(Attach(buffer.handle, buffer.size, self._allowance), descriptors)
        runner.pin(self._assignment.core)
        runner.ready()
        return runner

    def _ipc_works(self) -> bool:
        self._allowance = HEADROOM_BYTES
        try:
            with contextlib.closing(SharedBuffer.create(1, ipc=True)) as buffer:
                try:
                    self._attach(buffer)
                finally:
                    self._end_runner()
        except (driver.DriverError, HostError) as error:
            logger.warning("CUDA IPC does not work here, so tensors cross in host memory, which is slow: %s", error)
            return False
        return True

    def _describe(self) -> DeviceInfo:
        # One that was named is not loaded: another package's may be out of a confined judge's sight.
        language = self._settings.language or language_for(self._settings, self.device.is_gpu).name
        described = describe_device(language, 0 if self.device.is_gpu else None)
        return described.model_copy(update={"confinement": self._spares.layers})


@contextlib.contextmanager
def _stopwatch(stages: dict[str, float], name: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        stages[name] = stages.get(name, 0.0) + time.monotonic() - started
