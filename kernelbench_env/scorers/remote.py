"""The client's side of a scorer that runs elsewhere, whatever carries the requests.

Scoring has no side effects, so a request whose reply is lost is simply sent again, and the caller gets one verdict.
While the scorer answers nothing at all, requests wait for it and use up no tries.
"""

import asyncio
import logging
import math
import random
import time
from abc import abstractmethod

from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers.front import Front
from kernelbench_env.scorers.wire import Reply, Request, Rules
from kernelbench_env.submission import extract_code
from kernelbench_env.system.tasks import SharedCalls
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

ATTEMPTS = 8
ATTEMPTS_AT_START = 3
FIRST_WAIT_SECONDS = 0.5  # doubled each time: about a minute in all
# Added to the submission's own deadlines, for the wait in the other side's queue.
QUEUE_SECONDS = 3600.0
# A scorer that has answered nothing for this long is gone, and the run stops.
OUTAGE_SECONDS = 600.0
# A long queue and a frozen scorer are equally silent, so after this long it is asked whether it is there.
QUIET_SECONDS = 30.0


class Transient(Exception):
    """Another try may work. `attempts` is the most that are worth making."""

    def __init__(self, message: str, attempts: int = ATTEMPTS) -> None:
        super().__init__(message)
        self.attempts = attempts


class RemoteScorer(Front):
    def device_states(self) -> dict[str, str]:
        return dict(self._latest.states)

    @abstractmethod
    async def _connect(self) -> None: ...

    @abstractmethod
    async def _send(self, request: Request) -> Reply:
        """One try. Raises Transient, or a KernelBenchEnvError that ends the run."""

    async def _start(self) -> DeviceInfo:
        settings = self._settings
        self._rules = Rules.of(settings)
        self._outage, self._heard_at = SharedCalls[None](), time.monotonic()
        self._warned_at = -math.inf
        await self._connect()
        try:
            reply = await self._ask(Request(rules=self._rules), ATTEMPTS_AT_START)
        except Transient as failure:
            raise HostError(str(failure)) from None
        if set(reply.states.values()) == {OUT_OF_SERVICE}:
            raise HostError("The scorer has no device left in service. Its log says why.")
        if (reply.run_timeout, reply.build_timeout) != (settings.run_timeout, settings.build_timeout):
            logger.warning(
                "The scorer's own deadlines apply: run_timeout %g, build_timeout %g.",
                reply.run_timeout,
                reply.build_timeout,
            )
        self._rules = self._rules.model_copy(update={"language": reply.rules.language})  # which prompts will ask for
        return reply.device

    async def _grade(self, problem: Problem, code: str, completion: str, depth: Depth) -> Verdict:
        # The reasoning around the code is most of a completion, and can stay here.
        text = code if await asyncio.to_thread(extract_code, code) == code else completion
        text = text.encode(errors="replace").decode()
        request = Request(rules=self._rules, problem=problem, completion=text, depth=depth)
        try:
            verdict = (await self._ask(request, ATTEMPTS)).verdict
        except Transient as failure:
            logger.warning("A submission to %s is unscored: %s", problem.id, failure)
            return Verdict(status=Status.UNSCORED, feedback=str(failure))
        return verdict or Verdict(status=Status.UNSCORED, feedback="The scorer's reply held no verdict.")

    async def _audit(self, problem: Problem) -> Audit:
        try:
            audit = (await self._ask(Request(rules=self._rules, problem=problem), ATTEMPTS)).audit
        except Transient as failure:
            return Audit(trainable=False, conclusive=False, reason=f"The audit failed: {failure}")
        if audit is None:
            raise HostError("The scorer's reply held no audit.")
        return audit

    def _metrics(self) -> dict[str, float]:
        return self._latest.metrics | {"requests_resent": self._counts["resent"]}

    def _note_retry(self, reason: Exception) -> None:
        """Hundreds of requests may meet one fault, so the log gets a line now and then."""
        self._counts["resent"] += 1
        if time.monotonic() - self._warned_at >= QUIET_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("Sending a request again (%d so far). %s", self._counts["resent"], reason)

    async def _ask(self, request: Request, attempts: int) -> Reply:
        attempt = 0
        while True:
            try:
                return await (self._ask_watching(request) if request.problem else self._ask_once(request))
            except Transient as failure:
                if (attempt := attempt + 1) >= min(attempts, failure.attempts):
                    raise
                self._note_retry(failure)
            await asyncio.sleep(FIRST_WAIT_SECONDS * (2 ** (attempt - 1) + random.random()))
            if request.problem:
                await self._outage.call(None, self._until_it_answers)

    async def _ask_watching(self, request: Request) -> Reply:
        asking = asyncio.create_task(self._ask_once(request))
        try:
            while not (await asyncio.wait([asking], timeout=QUIET_SECONDS))[0]:
                if time.monotonic() - self._heard_at >= QUIET_SECONDS:
                    await self._outage.call(None, self._until_it_answers)
            return asking.result()
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    async def _until_it_answers(self) -> None:
        """Any reply ends the wait, since a busy scorer may keep this question in its queue."""
        began, warnings = time.monotonic(), 0
        while self._heard_at < began:
            try:
                await self._ask_once(Request(rules=self._rules), QUIET_SECONDS)
            except Transient as failure:
                if (waited := time.monotonic() - began) >= OUTAGE_SECONDS:
                    raise HostError(f"The scorer has not answered for {OUTAGE_SECONDS:g} s. {failure}") from None
                if waited >= warnings * 2 * QUIET_SECONDS:
                    logger.warning("Waiting up to %.0f s more for the scorer. %s", OUTAGE_SECONDS - waited, failure)
                    warnings += 1
                await asyncio.sleep(4 * FIRST_WAIT_SECONDS)
        if warnings:
            logger.info("The scorer is back.")

    async def _ask_once(self, request: Request, seconds: float | None = None) -> Reply:
        seconds = seconds or self._settings.build_timeout + self._settings.run_timeout + QUEUE_SECONDS
        try:
            async with asyncio.timeout(seconds):
                reply = await self._send(request)
        except TimeoutError:
            raise Transient(f"The scorer gave no answer in {seconds:g} s.", attempts=1) from None
        self._rules.require(reply.rules)
        if request.problem and reply.device.name != self.device.name:
            raise Transient(f"It was timed on {reply.device.name}, but this run began on {self.device.name}.")
        self._heard_at, self._latest = time.monotonic(), reply
        return reply
