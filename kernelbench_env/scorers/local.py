"""Scoring on this machine's devices."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
import sys
import time
from collections import Counter, defaultdict
from typing import Any, Self

from kernelbench_env.build.builder import Builder
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError
from kernelbench_env.judge.jobs import Fault, Job
from kernelbench_env.problem import Problem
from kernelbench_env.sandbox.messages import NeedsBuild
from kernelbench_env.sandbox.process import ForkServer, Rejected, probe_source
from kernelbench_env.scorers import canary, devices
from kernelbench_env.scorers.audit_cache import AuditCache
from kernelbench_env.scorers.pool import JudgePool, Result
from kernelbench_env.scorers.preparation import Preparer, Submission
from kernelbench_env.scorers.shared_calls import SharedCalls
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Audit, DeviceInfo, Language, Status, Verdict

logger = logging.getLogger(__name__)

MAX_COMPLETION_CHARS = 2_000_000
MAX_CODE_CHARS = 250_000
ATTEMPTS = 3
REMEMBERED_VERDICTS = 4096
ADMITTED_PER_DEVICE = 64


class LocalScorer:
    def __init__(self, settings: ScoringSettings) -> None:
        # Only these fields, so that a judge need not import whatever class extends them.
        self._settings = ScoringSettings(**{name: getattr(settings, name) for name in ScoringSettings.model_fields})
        # A timeout may have been a busy host's doing, so that submission gets another try when it comes again.
        self._verdicts = SharedCalls[Verdict](
            REMEMBERED_VERDICTS, keep=lambda verdict: verdict.status not in (Status.UNSCORED, Status.TIMEOUT)
        )
        self._audits = SharedCalls[Audit](REMEMBERED_VERDICTS)
        self._preparations = SharedCalls[Any](0)
        self._fatal_distributions: defaultdict[str, set[str]] = defaultdict(set)
        self._counts: Counter[str] = Counter()
        self._server: ForkServer | None = None
        self._exit = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        if sys.platform != "linux":
            raise HostError("Scoring needs Linux.")
        try:
            await self._start()
        except BaseException as error:
            await self._exit.aclose()
            if isinstance(error, OSError):
                raise HostError(f"Scoring could not start: {error}") from error
            raise
        layers = ", ".join(self.device.confinement) or "none"
        logger.info(
            "Scoring %s on %d x %s. Confinement: %s.", self._language, self.device.count, self.device.name, layers
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exit.aclose()

    @property
    def device(self) -> DeviceInfo:
        return self._device

    async def score(self, problem: Problem, completion: str) -> Verdict:
        verdict = await self._score(problem, completion)
        self._counts["verdicts"] += 1
        settings = self._settings.model_dump(include={"protocol", "precision", "baseline"})
        return verdict.model_copy(update={"device": self.device.name, **settings})

    async def audit(self, problem: Problem) -> Audit:
        return await self._audits.call(problem.digest, lambda: self._audit(problem))

    def metrics(self) -> dict[str, float]:
        seconds, counts = time.monotonic() - self._started, self._counts
        return self._builder.metrics() | {
            "verdicts": counts["verdicts"],
            "verdicts_per_minute": 60 * counts["verdicts"] / seconds,
            "verdicts_reused": counts["reused"],
            "retries": counts["retries"],
            "in_flight": counts["in_flight"],
            "queue_depth": self._pool.queue_depth,
            "device_busy_share": self._pool.busy_seconds / (seconds * self.device.count),
            "devices_in_service": sum(state != "out of service" for state in self._pool.states.values()),
            "judge_restarts": self._pool.restarts,
        }

    def device_states(self) -> dict[str, str]:
        return dict(self._pool.states)

    async def _start(self) -> None:
        settings = self._settings
        gpus = devices.choose_gpus(settings, await asyncio.to_thread(devices.visible_gpus))
        self._gpu = bool(gpus)
        self._language: Language = settings.language or ("cuda" if gpus else "cpp")
        # On a GPU, a judge and its runner need a core between them, and the next runner another.
        workers = settings.build_workers or max(1, len(os.sched_getaffinity(0)) - 2 * len(gpus))
        self._builder = Builder(
            settings.cache_dir,
            capability=gpus[0].capability if gpus else None,
            workers=workers,
            cache_bytes=int(settings.cache_gb * 1e9),
        )
        self._preparer = Preparer(settings, self._builder, self._server_socket, self._gpu, workers)
        self._pool = JudgePool(devices.assignments(settings, gpus), self._server_socket, self._probe, self._canary)
        self._admission = asyncio.Semaphore(2 * workers + ADMITTED_PER_DEVICE * max(1, len(gpus)))
        self._exit.push_async_callback(self._close)
        # Each judge asks for this too. Asking now lets the headers compile while the judges import torch.
        tasks = [asyncio.create_task(self._pool.start()), asyncio.create_task(self._canary())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        self._device: DeviceInfo = tasks[0].result()  # type: ignore[assignment]
        self._audit_cache = AuditCache(settings, self._device)
        self._started = time.monotonic()

    async def _close(self) -> None:
        await self._pool.close()
        for calls in (self._verdicts, self._audits, self._preparations):
            await calls.cancel()
        if self._server is not None:
            await asyncio.to_thread(self._server.close)

    def _server_socket(self) -> socket.socket:
        if self._server is None or not self._server.alive:
            if self._server is not None:
                self._server.close()
            self._server = ForkServer(self._gpu)
        return self._server.socket

    async def _probe(self) -> str:
        return str(await self._preparations.call("probe", lambda: self._builder.build_library(probe_source())))

    async def _canary(self) -> Job:
        async def prepare() -> Job:
            self._server_socket()
            if self._language != "triton":
                await self._builder.start(cuda=self._gpu)
            submission = Submission(canary.PROBLEM, canary.solution(self._language))
            # Not under the user's deadlines, which are for judging kernels and not hosts.
            preparer = Preparer(ScoringSettings(), self._builder, self._server_socket, self._gpu, 1)
            try:
                await preparer.prepare(submission)
            except Rejected as rejected:
                raise HostError(
                    f"This host cannot build a known-good {self._language} kernel; `kernelbench-env doctor` checks "
                    f"what it needs.\n{rejected.feedback}"
                ) from None
            return Job(submission.problem, submission.code, tuple(submission.extensions), ScoringSettings().run_timeout)

        job: Job = await self._preparations.call("canary", prepare)
        return job

    async def _score(self, problem: Problem, completion: str) -> Verdict:
        if len(completion) > MAX_COMPLETION_CHARS:
            return Verdict(status=Status.NO_CODE, feedback=f"The answer is over {MAX_COMPLETION_CHARS} characters.")
        code = await asyncio.to_thread(extract_code, completion)
        if code is None:
            return Verdict(status=Status.NO_CODE, feedback="The answer has no code that defines ModelNew.")
        if len(code) > MAX_CODE_CHARS:
            return Verdict(status=Status.COMPILE_ERROR, feedback=f"The code is over {MAX_CODE_CHARS} characters.")
        key = (problem.digest, hashlib.sha256(code.encode(errors="replace")).digest())
        self._counts["reused"] += key in self._verdicts
        self._counts["in_flight"] += 1
        try:
            return await self._verdicts.call(key, lambda: self._grade(Submission(problem, code)))
        finally:
            self._counts["in_flight"] -= 1

    async def _grade(self, submission: Submission) -> Verdict:
        async with self._admission:
            try:
                verdict = await self._grade_with_retries(submission)
            except Rejected as rejected:
                verdict = Verdict(status=rejected.status, feedback=rejected.feedback)
        stages = {name: round(value, 4) for name, value in (submission.seconds | verdict.stage_seconds).items()}
        return verdict.model_copy(update={"stage_seconds": stages})

    async def _grade_with_retries(self, submission: Submission) -> Verdict:
        judges_lost, failure = 0, ""
        for _ in range(ATTEMPTS):
            submission.extensions.clear()  # the cache may have dropped one
            try:
                await self._preparer.prepare(submission)
            except (HostError, OSError) as error:
                failure = str(error)
            else:
                result = await self._on_device(submission)
                if isinstance(result.outcome, Verdict):
                    return result.outcome
                assert isinstance(result.outcome, Fault)
                failure = result.outcome.message
                if result.outcome.of_problem:
                    break
                judges_lost += result.stage.submission and result.judge_is_healthy and not result.outcome.shortage
                if judges_lost == 2:
                    raise Rejected(Status.RUNTIME_ERROR, "Running it brought down the grader twice.")
            self._counts["retries"] += 1
        logger.warning("A submission to %s is unscored: %s", submission.problem.id, failure)
        return Verdict(status=Status.UNSCORED, feedback=failure)

    async def _on_device(self, submission: Submission) -> Result:
        """A runner that reaches a new build loses its turn, and starts afresh once the build is done."""
        while True:
            result = await self._turn(submission.problem, submission)
            submission.seconds["queue"] += result.queue_seconds
            if not isinstance(result.outcome, NeedsBuild):
                return result
            try:
                await self._preparer.build(submission, result.outcome, on_device=True)
            except (HostError, OSError) as error:
                return Result(Fault(str(error), shortage=True), result.stage, True, 0.0)

    async def _turn(self, problem: Problem, submission: Submission | None) -> Result:
        fatal = self._fatal_distributions[problem.digest]
        code, extensions = (submission.code, tuple(submission.extensions)) if submission else (None, ())
        result = await self._pool.run(Job(problem, code, extensions, self._settings.run_timeout, frozenset(fatal)))
        # A reference may assert on the device that its inputs are in range, which takes the judge with it.
        if isinstance(result.outcome, Fault) and result.stage.distribution and not result.outcome.shortage:
            fatal.add(result.stage.distribution)
        return result

    async def _audit(self, problem: Problem) -> Audit:
        if audit := await asyncio.to_thread(self._audit_cache.get, problem):
            return audit
        for _ in range(ATTEMPTS):
            outcome = (await self._turn(problem, None)).outcome
            if isinstance(outcome, Audit):
                await asyncio.to_thread(self._audit_cache.put, problem, outcome)
                return outcome
        assert isinstance(outcome, Fault)
        reason = f"The audit failed: {outcome.message}"
        return Audit(trainable=False, reason=reason, device=self.device.name, precision=self._settings.precision)
