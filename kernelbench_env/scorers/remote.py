"""The client's side of a scorer that runs elsewhere, whatever carries the requests.

Scoring has no side effects, so a request whose reply is lost is simply sent again, and the caller gets one verdict.
"""

import asyncio
import logging
import time
from abc import abstractmethod

import tenacity

from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers.front import Front
from kernelbench_env.scorers.wire import Reply, Request, Rules
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Audit, DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

ATTEMPTS = 8
ATTEMPTS_AT_START = 3
FIRST_WAIT_SECONDS = 0.5  # doubled each time: about a minute in all, which outlasts a restart
# Added to the submission's own deadlines, for the wait in the other side's queue.
QUEUE_SECONDS = 3600.0
# A scorer that has answered nothing for this long is gone, and the run stops.
OUTAGE_SECONDS = 600.0


class Transient(Exception):
    """Another try may work. `attempts` is the most that are worth making."""

    def __init__(self, message: str, attempts: int = ATTEMPTS) -> None:
        super().__init__(message)
        self.attempts = attempts


class RemoteScorer(Front):
    _failing_since: float | None = None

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
        await self._connect()
        try:
            reply = self._latest = await self._ask(Request(rules=self._rules), ATTEMPTS_AT_START)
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
        self._rules = reply.rules  # with the language that prompts will now ask for
        return reply.device

    async def _grade(self, problem: Problem, code: str, completion: str) -> Verdict:
        # The reasoning around the code is most of a completion, and can stay here.
        text = code if await asyncio.to_thread(extract_code, code) == code else completion
        request = Request(rules=self._rules, problem=problem, completion=text.encode(errors="replace").decode())
        try:
            verdict = (await self._ask(request, ATTEMPTS)).verdict
        except Transient as failure:
            if time.monotonic() - (self._failing_since or time.monotonic()) > OUTAGE_SECONDS:
                raise HostError(f"The scorer has not answered for {OUTAGE_SECONDS:g} s. {failure}") from None
            logger.warning("A submission to %s is unscored: %s", problem.id, failure)
            return Verdict(status=Status.UNSCORED, feedback=str(failure))
        return verdict or Verdict(status=Status.UNSCORED, feedback="The scorer's reply held no verdict.")

    async def _audit(self, problem: Problem) -> Audit:
        try:
            audit = (await self._ask(Request(rules=self._rules, problem=problem), ATTEMPTS)).audit
        except Transient as failure:  # calling the problem untrainable would drop it for the whole run
            raise HostError(f"Could not audit {problem.id}. {failure}") from None
        if audit is None:
            raise HostError("The scorer's reply held no audit.")
        return audit

    def _metrics(self) -> dict[str, float]:
        return self._latest.metrics | {"requests_resent": self._counts["resent"]}

    async def _ask(self, request: Request, attempts: int) -> Reply:
        def enough(state: tenacity.RetryCallState) -> bool:
            failure = state.outcome and state.outcome.exception()
            return not isinstance(failure, Transient) or state.attempt_number >= min(attempts, failure.attempts)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Transient),
            stop=enough,
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS) + tenacity.wait_random(0, FIRST_WAIT_SECONDS),
            before_sleep=lambda _: self._counts.update(resent=1),
            reraise=True,
        )
        reply: Reply = await retrying(self._ask_once, request)
        return reply

    async def _ask_once(self, request: Request) -> Reply:
        seconds = self._settings.build_timeout + self._settings.run_timeout + QUEUE_SECONDS
        try:
            try:
                async with asyncio.timeout(seconds):
                    reply = await self._send(request)
            except TimeoutError:
                raise Transient(f"The scorer gave no answer in {seconds:g} s.", attempts=1) from None
            self._rules.require(reply.rules)
            if request.problem and reply.device.name != self.device.name:
                raise Transient(f"It was timed on {reply.device.name}, but this run began on {self.device.name}.")
        except Transient:
            self._failing_since = self._failing_since or time.monotonic()
            raise
        self._failing_since, self._latest = None, reply
        return reply
