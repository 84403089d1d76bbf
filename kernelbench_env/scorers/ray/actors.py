"""What runs on the cluster. Nodes share no disk, so a finished build travels with the submission."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray

from kernelbench_env import __version__
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine import devices
from kernelbench_env.engine.judge_pool import JobResult
from kernelbench_env.engine.machine import Machine
from kernelbench_env.engine.preparation import Submission
from kernelbench_env.harness.messages import NeedsBuild
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.runners import Rejected, with_library
from kernelbench_env.scorers.wire import require_version
from kernelbench_env.verdict import DeviceInfo, Status

T = TypeVar("T")


class Restarted(Exception):
    """Ray has restarted this actor, perhaps on another node, and it must be started and checked again."""


@dataclass(frozen=True)
class Started:
    node: str
    host: str
    device: DeviceInfo | None


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    metrics: dict[str, float]
    device: str = ""


@dataclass(frozen=True)
class Prepared:
    submission: Submission
    rejection: tuple[Status, str] | None


class _Actor(ABC):
    def __init__(self, version: str, settings: dict[str, Any]) -> None:
        self._version, self._values = version, settings
        self._machine: Machine | None = None
        self._started: Started | None = None
        self._starting = asyncio.Lock()

    async def start(self) -> Started:
        """Returns at once if it has been done, so it also serves to ask whether the actor is there."""
        require_version(client=self._version, scorer=__version__)
        async with self._starting:
            if self._started is None:
                try:
                    device = await self._start(ScoringSettings(**self._values))
                except BaseException:
                    await self.close()
                    raise
                self._started = Started(ray.get_runtime_context().get_node_id(), os.uname().nodename, device)
        return self._started

    async def close(self) -> None:
        machine, self._machine, self._started = self._machine, None, None
        if machine:
            await machine.close()

    @abstractmethod
    async def _start(self, settings: ScoringSettings) -> DeviceInfo | None: ...

    def _ready(self) -> Machine:
        if self._started is None or self._machine is None:
            raise Restarted
        return self._machine


class JudgeActor(_Actor):
    """Owns the one GPU that Ray has made visible to it, or else a core."""

    async def run(self, job: Job) -> Answer[tuple[JobResult, float]]:
        """Also gives the seconds that the job spent here."""
        self._ready()
        arrived = time.monotonic()
        result = await self._pool.run(job)
        metrics = {"busy_seconds": self._pool.busy_seconds, "judge_restarts": self._pool.restarts}
        metrics["regrades"] = self._pool.regrades
        return Answer((result, time.monotonic() - arrived), metrics, self._device.name)

    async def _start(self, settings: ScoringSettings) -> DeviceInfo:
        gpus = devices.choose_gpus(settings, await asyncio.to_thread(devices.visible_gpus))
        # By the GPU's number, so that the judges on one node take different cores.
        number = next(map(str, ray.get_gpu_ids()), "")
        core = devices.CORES_PER_JUDGE * int(number) + 1 if number.isdecimal() else None
        self._machine = Machine(settings, gpus[0].capability if gpus else None, devices.CORES_PER_JUDGE)
        self._pool, self._device = await self._machine.start_judges(devices.assignments(settings, gpus, core))
        return self._device


class BuildActor(_Actor):
    def __init__(self, version: str, settings: dict[str, Any], capability: str | None, workers: int) -> None:
        super().__init__(version, settings)
        self._capability, self._workers = capability, workers

    async def build(self, submission: Submission, need: NeedsBuild | None, on_device: bool) -> Answer[Prepared]:
        """Builds `need`, or without one, all that the code asks for when it is imported."""
        machine, rejection = self._ready(), None
        try:
            if need is None:
                await machine.preparer.prepare(submission)
            else:
                await machine.preparer.build(submission, need, on_device)
        except Rejected as rejected:
            rejection = (rejected.status, rejected.feedback)
        submission.extensions = await asyncio.to_thread(lambda: list(map(with_library, submission.extensions)))
        return Answer(Prepared(submission, rejection), machine.builder.metrics())

    async def _start(self, settings: ScoringSettings) -> None:
        self._machine = Machine(settings, self._capability, self._workers)
        await self._machine.start_builds()
