"""Scoring on this machine's devices."""

import asyncio
import sys
import time

from kernelbench_env.engine import devices
from kernelbench_env.engine.dispatch import Dispatcher
from kernelbench_env.engine.machine import Machine
from kernelbench_env.engine.preparation import Submission
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers.front import Front
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Verdict


class LocalScorer(Front):
    def device_states(self) -> dict[str, str]:
        return dict(self._pool.states)

    async def unload(self) -> None:
        """Frees a device's memory for a trainer that shares it."""
        await self._pool.unload()

    async def _start(self) -> DeviceInfo:
        if sys.platform != "linux":
            raise HostError("Scoring on this machine needs Linux. Set `scorer` to modal, or to a service's URL.")
        settings = self._settings
        gpus = devices.choose_gpus(settings, await asyncio.to_thread(devices.visible_gpus))
        workers = devices.build_workers(settings, len(gpus))
        self._machine = Machine(settings, gpus[0].capability if gpus else None, workers)
        self._exit.push_async_callback(self._machine.close)
        self._pool, device = await self._machine.start_judges(devices.assignments(settings, gpus))
        self._dispatcher = Dispatcher(settings, device, self._machine.preparer, self._pool, workers)
        return device

    async def _grade(self, problem: Problem, code: str, completion: str, depth: Depth) -> Verdict:
        return await self._dispatcher.grade(Submission(problem, code, depth))

    async def _audit(self, problem: Problem) -> Audit:
        return await self._dispatcher.audit(problem)

    def _metrics(self) -> dict[str, float]:
        device_seconds = (time.monotonic() - self._started) * self.device.count
        return self._machine.builder.metrics() | {
            "retries": self._dispatcher.retries,
            "regrades": self._pool.regrades,
            "queue_depth": self._pool.queue_depth,
            "device_busy_share": self._pool.busy_seconds / device_seconds,
            "judge_restarts": self._pool.restarts,
        }
