"""Judges, one per device, that take batches of siblings from one queue.

Every job gets exactly one result. A judge that fails is replaced, and must grade the known-good kernel before it takes
another job; a device on which that keeps failing is taken out of service. A problem that brings down a healthy judge
is given to none again.
"""

import asyncio
import logging
import math
import socket
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from kernelbench_env.engine import host
from kernelbench_env.engine.judge_link import JudgeLink
from kernelbench_env.errors import HostError
from kernelbench_env.judge.jobs import MOST_SIBLINGS, Again, Assignment, Cancel, Fault, Job, JobOutcome, Stage
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

OUT_OF_SERVICE = "out of service"
REVIVALS = 3
# A crash or a kill may be the host's doing, so it takes this many in a row to blame a problem.
STRIKES = 3
# A judge stays with the problem that it has loaded for at most this many jobs while others wait.
STREAK = 32


@dataclass(frozen=True)
class JobResult:
    outcome: JobOutcome
    stage: Stage  # the last that the judge announced
    judge_is_healthy: bool
    queue_seconds: float


@dataclass(eq=False)
class QueuedJob:
    job: Job
    result: asyncio.Future[JobResult]
    queued_at: float


class JudgePool:
    def __init__(
        self,
        assignments: dict[str, Assignment],
        server: Callable[[], socket.socket],
        probe: Callable[[], Awaitable[str]],
        canary: Callable[[], Awaitable[Job]],
    ) -> None:
        self._assignments, self._server, self._probe, self._canary = assignments, server, probe, canary
        self._links: dict[str, JudgeLink] = {}
        self._waiting: dict[str, deque[QueuedJob]] = {}  # by problem, oldest first
        self._work = asyncio.Event()
        self._tasks: list[asyncio.Task[Any]] = []
        self._closed = ""
        self._strikes: Counter[str] = Counter()
        self._barred: dict[str, Fault] = {}  # both by problem
        self.states = dict.fromkeys(assignments, "starting")
        self.restarts = self.regrades = 0
        self.busy_seconds = 0.0

    @property
    def queue_depth(self) -> int:
        return sum(map(len, self._waiting.values()))

    async def start(self) -> DeviceInfo:
        self._tasks = [asyncio.create_task(self._start_judge(label)) for label in self._assignments]
        devices: list[DeviceInfo] = await asyncio.gather(*self._tasks)
        if len(names := sorted({device.name for device in devices})) > 1:
            raise HostError(f"Speeds on {' and '.join(names)} cannot be compared. List one model in `devices`.")
        self._tasks = [asyncio.create_task(self._serve(label)) for label in self._assignments]
        return devices[0].model_copy(update={"count": len(devices)})

    async def close(self) -> None:
        self._fail_waiting("The scorer is closed.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(asyncio.to_thread(link.close) for link in self._links.values()))

    async def run(self, job: Job) -> JobResult:
        if self._closed:
            raise HostError(self._closed)
        queued = QueuedJob(job, asyncio.get_running_loop().create_future(), time.monotonic())
        self._waiting.setdefault(job.problem.digest, deque()).append(queued)
        self._work.set()
        return await queued.result

    async def unload(self) -> None:
        """Has the idle judges load the canary's tiny problem, which frees the memory of the one before."""
        job = replace(self._known_good, code=None, extensions=())
        # A pool that has failed says so to its next submission, and not in place of the last one's verdict.
        await asyncio.gather(*(self.run(job) for _ in self._assignments), return_exceptions=True)

    async def _start_judge(self, label: str) -> DeviceInfo:
        if label in self._links:
            await asyncio.to_thread(self._links.pop(label).close)
        link = self._links[label] = JudgeLink(self._assignments[label], self._server())
        device = await link.begin(await self._probe())
        if not isinstance(device, DeviceInfo):
            raise HostError(f"The judge for {label} could not start: {_why(device)}")
        self._known_good = await self._canary()
        [verdict] = await link.ask([self._known_good])
        if isinstance(verdict, Again):
            [verdict] = await link.ask([replace(self._known_good, again=True)])
        # It is `unscored` if it was right, and another process kept it from being timed.
        if not isinstance(verdict, Verdict) or verdict.status not in (Status.CORRECT, Status.UNSCORED):
            raise HostError(f"{label} fails a known-good {device.language} kernel: {_why(verdict)}")
        return device

    async def _serve(self, label: str) -> None:
        loaded, streak = "", 0
        while True:
            self.states[label] = "idle"
            batch = await self._next(loaded if streak < STREAK else "")
            digest = batch[0].job.problem.digest
            loaded, streak = digest, len(batch) + streak * (digest == loaded and streak < STREAK)
            self.states[label] = "busy"
            started = time.monotonic()
            try:
                results = await self._take(label, batch)
            except asyncio.CancelledError:
                for queued in batch:
                    _settle(queued, HostError("The scorer is closed."))
                raise
            except Exception as error:  # nothing awaits this task, so its end would leave every job waiting
                logger.exception("%s is out of service: its judge could not be kept going.", label)
                results = [JobResult(Fault(repr(error), fatal=True, shortage=True), Stage(), False, 0.0)]
            self._hand_back(batch, results, started)
            if not results[0].judge_is_healthy:
                self.states[label] = OUT_OF_SERVICE
                if set(self.states.values()) == {OUT_OF_SERVICE}:
                    self._fail_waiting("No scoring device is left in service. The log above says why.")
                return

    def _hand_back(self, batch: list[QueuedJob], results: list[JobResult], started: float) -> None:
        """Those without a final outcome go to the front of the queue."""
        unfinished = batch[len(results) :]
        for queued, result in zip(batch, results, strict=False):
            outcome = result.outcome
            if isinstance(outcome, Again) and outcome.loads_weights and not queued.job.loads_weights:
                queued.job = replace(queued.job, loads_weights=True)
            elif isinstance(outcome, Again):
                logger.info("Grading a submission to %s again, alone: %s.", queued.job.problem.id, outcome.reason[:200])
                if queued.job.again:  # only a problem that has changed its judge says so twice
                    outcome = Fault("The judge asked for a second retry.", of_problem=True)
                queued.job, self.regrades = replace(queued.job, again=True), self.regrades + 1
            if isinstance(outcome, Again | Cancel):
                unfinished.append(queued)
            else:
                _settle(queued, replace(result, outcome=outcome, queue_seconds=started - queued.queued_at))
        if unfinished:
            digest = batch[0].job.problem.digest
            self._waiting = {digest: deque([*unfinished, *self._waiting.pop(digest, ())])} | self._waiting
            self._work.set()

    async def _take(self, label: str, batch: list[QueuedJob]) -> list[JobResult]:
        """For the first of the batch, at least."""
        if barred := self._barred.get(digest := batch[0].job.problem.digest):
            return [JobResult(barred, Stage(), True, 0.0)]
        out_of_service = [JobResult(Fault(f"{label} is out of service.", fatal=True, shortage=True), Stage(), False, 0)]
        # A judge that was lost while idle, or whose fork server was, must not cost the job one of its tries.
        if not self._links[label].works_with(self._server()):
            logger.warning("Replacing the judge for %s: it, its folder or its fork server is gone.", label)
            if not await self._revive(label):
                return out_of_service
        link, outcomes = await self._ask(label, batch)
        if isinstance(first := outcomes[0], Fault) and first.harmless:
            logger.warning("Replacing the judge for %s: %s", label, first.message)
            if not await self._revive(label):
                return out_of_service
            link, outcomes = await self._ask(label, batch)
        healthy = True
        if isinstance(first := outcomes[0], Fault) and first.fatal:
            logger.warning("Replacing the judge for %s: %s", label, first.message)
            if healthy := await self._revive(label):
                first = self._blame(digest, first, link)
            in_company = len(batch) > 1 and link.stage.submission
            outcomes = [Again("its judge was lost in a batch") if in_company else first] * len(batch)
        else:
            del self._strikes[digest]
        outcomes = await run_all(map(_unless_the_hosts, outcomes))
        return [JobResult(outcome, link.stage, healthy, 0.0) for outcome in outcomes]

    async def _ask(self, label: str, batch: list[QueuedJob]) -> tuple[JudgeLink, list[JobOutcome]]:
        link, started, under_way = self._links[label], time.monotonic(), True

        def pass_on_cancellation(_: object) -> None:
            if under_way:
                link.cancel()

        self.states[label] = "busy"
        for queued in batch:
            queued.result.add_done_callback(pass_on_cancellation)
        outcomes = await link.ask([queued.job for queued in batch])
        under_way = False
        self.busy_seconds += time.monotonic() - started
        return link, outcomes

    def _blame(self, digest: str, fault: Fault, link: JudgeLink) -> Fault:
        """Bars the problem if it was what brought the judge down."""
        if link.stage.problem and (link.was_killed or not (fault.shortage or link.stage.distribution)):
            self._strikes[digest] += 1
        if not fault.of_problem and self._strikes[digest] < STRIKES:
            return fault
        self._barred[digest] = Fault(fault.message, of_problem=True)
        return self._barred[digest]

    async def _revive(self, label: str) -> bool:
        self.states[label] = "starting"
        for _ in range(REVIVALS):
            self.restarts += 1
            try:
                await self._start_judge(label)
                return True
            except (HostError, OSError) as error:
                logger.warning("%s", error)
        logger.error("%s is out of service: it failed its known-good kernel %d times.", label, REVIVALS)
        if label in self._links:
            await asyncio.to_thread(self._links.pop(label).close)
        return False

    async def _next(self, preferred: str) -> list[QueuedJob]:
        """Siblings stay together, unless that would leave a device idle."""
        while True:
            while not self._waiting:
                self._work.clear()
                await self._work.wait()
            idle = sum(state == "idle" for state in self.states.values())
            share = math.ceil(self.queue_depth / idle) if len(self._waiting) < idle else MOST_SIBLINGS
            most = min(share, MOST_SIBLINGS)
            digest = preferred if preferred in self._waiting else next(iter(self._waiting))
            jobs = deque(queued for queued in self._waiting.pop(digest) if not queued.result.done())
            batch = [jobs.popleft()] if jobs else []
            for queued in [queued for queued in jobs if _go_together(batch[0].job, queued.job)][: most - 1]:
                jobs.remove(queued)
                batch.append(queued)
            if jobs:  # to the back, so that an idle judge takes up another problem
                self._waiting[digest] = jobs
            if batch:
                return batch

    def _fail_waiting(self, reason: str) -> None:
        self._closed = self._closed or reason
        for jobs in self._waiting.values():
            for queued in jobs:
                _settle(queued, HostError(reason))
        self._waiting.clear()


async def _unless_the_hosts(outcome: JobOutcome) -> JobOutcome:
    killed = isinstance(outcome, Fault) and outcome.if_repeated is not None
    failed = isinstance(outcome, Verdict) and outcome.status in (Status.COMPILE_ERROR, Status.RUNTIME_ERROR)
    if (killed or failed) and (shortage := await host.shortage(killed)):
        return Fault(shortage, shortage=True)
    return outcome


def _go_together(*jobs: Job) -> bool:
    """Deeper ones would keep their siblings waiting for seconds."""
    depths = {job.depth for job in jobs}
    return depths in ({"grade"}, {"test"}) and all(job.code is not None and not job.again for job in jobs)


def _settle(queued: QueuedJob, result: JobResult | Exception) -> None:
    if queued.result.done():
        return
    if isinstance(result, Exception):
        queued.result.set_exception(result)
    else:
        queued.result.set_result(result)


def _why(outcome: JobOutcome) -> str:
    if isinstance(outcome, Verdict):
        return f"{outcome.status}. {outcome.feedback}"
    return outcome.message if isinstance(outcome, Fault) else "it did not finish."
