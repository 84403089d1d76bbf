"""One machine's means of scoring: its compilers, its fork server, and the judges that they equip."""

import asyncio
import socket
from typing import Any

from kernelbench_env.build.builder import Builder
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError
from kernelbench_env.judge.jobs import Assignment, Job
from kernelbench_env.sandbox.process import ForkServer, Rejected, probe_source
from kernelbench_env.scorers import canary
from kernelbench_env.scorers.pool import JudgePool
from kernelbench_env.scorers.preparation import Preparer, Submission
from kernelbench_env.tasks import SharedCalls, run_all
from kernelbench_env.verdict import DeviceInfo, Language


class Machine:
    def __init__(self, settings: ScoringSettings, capability: str | None, workers: int) -> None:
        """`capability` is that of the GPU to build for, which may be on another machine. None means the CPU."""
        self._gpu = capability is not None
        self._language: Language = settings.language or ("cuda" if self._gpu else "cpp")
        self._preparations = SharedCalls[Any]()
        self._server: ForkServer | None = None
        self._pool: JudgePool | None = None
        self.builder = Builder(
            settings.cache_dir, capability=capability, workers=workers, cache_bytes=int(settings.cache_gb * 1e9)
        )
        self.preparer = Preparer(settings, self.builder, self._server_socket, self._gpu, workers)

    async def start_builds(self) -> None:
        """Makes what builds share. Raises HostError unless the known-good kernel can be built."""
        await run_all([self._canary(), self._probe()])

    async def start_judges(self, assignments: dict[str, Assignment]) -> tuple[JudgePool, DeviceInfo]:
        self._pool = JudgePool(assignments, self._server_socket, self._probe, self._canary)
        # Each judge asks for the canary too. Asking now lets the headers compile while the judges import torch.
        device, _ = await run_all([self._pool.start(), self._canary()])
        assert isinstance(device, DeviceInfo)
        return self._pool, device

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()
        await self._preparations.cancel()
        self.builder.close()
        if self._server is not None:
            await asyncio.to_thread(self._server.close)

    def _server_socket(self) -> socket.socket:
        if self._server is None or not self._server.alive:
            if self._server is not None:
                self._server.close()
            self._server = ForkServer(self._gpu)
        return self._server.socket

    async def _probe(self) -> str:
        return str(await self._preparations.call("probe", lambda: self.builder.build_library(probe_source())))

    async def _canary(self) -> Job:
        async def prepare() -> Job:
            self._server_socket()
            if self._language != "triton":
                await self.builder.start(cuda=self._gpu)
            submission = Submission(canary.PROBLEM, canary.solution(self._language))
            # Not under the user's deadlines, which are for judging kernels and not hosts.
            preparer = Preparer(ScoringSettings(), self.builder, self._server_socket, self._gpu, 1)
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
