"""What every back end does before any work is sent anywhere: finding the code, and doing identical work once."""

import asyncio
import contextlib
import hashlib
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Self, TypeVar

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.submission import extract_code, why_no_code
from kernelbench_env.system.tasks import SharedCalls
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_COMPLETION_CHARS = 2_000_000
MAX_CODE_CHARS = 250_000
REMEMBERED_VERDICTS = 4096
# A host in trouble can cause these, so the submission gets another try when it comes again.
_DOUBTFUL = (Status.UNSCORED, Status.TIMEOUT, Status.RUNTIME_ERROR, Status.COMPILE_ERROR)


class Front(ABC):
    """A Scorer, once a back end has filled in the abstract methods."""

    def __init__(self, settings: ScoringSettings) -> None:
        self._settings = settings.scoring()
        self._verdicts = SharedCalls[Verdict](REMEMBERED_VERDICTS, keep=lambda verdict: verdict.status not in _DOUBTFUL)
        # An audit that we failed to finish reads as unfit too, and a service must not tell that to every later run.
        self._audits = SharedCalls[Audit](REMEMBERED_VERDICTS, keep=lambda audit: audit.trainable)
        self._counts: Counter[str] = Counter()
        self._exit = contextlib.AsyncExitStack()
        self._closed = False

    async def __aenter__(self) -> Self:
        try:
            device = self._device = await self._start()
        except BaseException as error:
            await self._exit.aclose()
            if isinstance(error, OSError):
                raise HostError(f"Scoring could not start: {error}") from error
            raise
        self._started = time.monotonic()
        layers = ", ".join(device.confinement) or "none"
        logger.info("Scoring %s on %d x %s. Confinement: %s.", device.language, device.count, device.name, layers)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # Work first: a submission on its way would restart whatever had been closed under it.
        self._closed = True
        await self._verdicts.cancel()
        await self._audits.cancel()
        await self._exit.aclose()

    @property
    def device(self) -> DeviceInfo:
        return self._device

    async def score(self, problem: Problem, completion: str, depth: Depth = "grade") -> Verdict:
        verdict = await self._score(problem, completion, depth)
        self._counts["verdicts" if depth == "grade" else "tool_calls"] += 1
        settings = self._settings.model_dump(include={"protocol", "precision", "baseline"})
        return verdict.model_copy(update={"device": self.device.name, "depth": depth, **settings})

    async def audit(self, problem: Problem) -> Audit:
        return await self._share(self._audits, problem.digest, lambda: self._audit(problem))

    def metrics(self) -> dict[str, float]:
        counts = self._counts
        return self._metrics() | {
            "verdicts": counts["verdicts"],
            "verdicts_per_minute": 60 * counts["verdicts"] / (time.monotonic() - self._started),
            "verdicts_reused": counts["reused"],
            "tool_calls": counts["tool_calls"],
            "in_flight": counts["in_flight"],
            "devices_in_service": sum(state != OUT_OF_SERVICE for state in self.device_states().values()),
        }

    @abstractmethod
    def device_states(self) -> dict[str, str]: ...

    @abstractmethod
    async def _start(self) -> DeviceInfo:
        """Whatever it starts, it leaves to `_exit` to end."""

    @abstractmethod
    async def _grade(self, problem: Problem, code: str, completion: str, depth: Depth) -> Verdict: ...

    @abstractmethod
    async def _audit(self, problem: Problem) -> Audit: ...

    @abstractmethod
    def _metrics(self) -> dict[str, float]: ...

    async def _score(self, problem: Problem, completion: str, depth: Depth) -> Verdict:
        if len(completion) > MAX_COMPLETION_CHARS:
            return Verdict(status=Status.NO_CODE, feedback=f"The answer is over {MAX_COMPLETION_CHARS} characters.")
        code = await asyncio.to_thread(extract_code, completion)
        if code is None:
            return Verdict(status=Status.NO_CODE, feedback=await asyncio.to_thread(why_no_code, completion))
        if len(code) > MAX_CODE_CHARS:
            return Verdict(status=Status.COMPILE_ERROR, feedback=f"The code is over {MAX_CODE_CHARS} characters.")
        key = (problem.digest, hashlib.sha256(code.encode(errors="replace")).digest(), depth)
        reused = key in self._verdicts
        self._counts["reused"] += reused and depth == "grade"
        self._counts["in_flight"] += 1
        try:
            verdict = await self._share(self._verdicts, key, lambda: self._grade(problem, code, completion, depth))
        finally:
            self._counts["in_flight"] -= 1
        return verdict.model_copy(update={"stage_seconds": {}}) if reused else verdict

    async def _share(self, calls: SharedCalls[T], key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        try:
            if not self._closed:
                return await calls.call(key, work)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if not self._closed or (caller and caller.cancelling()):
                raise
        raise HostError("The scorer is closed.")
