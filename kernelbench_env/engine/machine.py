"""One machine's means of scoring: its compilers, its fork server, and the judges that they equip."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernelbench_env import confinement
from kernelbench_env.compiler.builder import Builder
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.judge_pool import JudgePool
from kernelbench_env.engine.models import models_folder, offline_variables
from kernelbench_env.engine.preparation import Preparer, Submission
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import PROBE_SOURCE
from kernelbench_env.judge.jobs import FEW_QUEUES, SINGLE_THREADED, Assignment, Job
from kernelbench_env.judge.runners import Rejected
from kernelbench_env.languages import KernelLanguage, language_for
from kernelbench_env.problem import Problem
from kernelbench_env.system import extras
from kernelbench_env.system.tasks import SharedCalls, run_all
from kernelbench_env.verdict import DeviceInfo

SERVER_ENVIRONMENT = SINGLE_THREADED | {
    # Without this, importing torch.utils.cpp_extension starts CUDA, which no forked child could then use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Kernels that torch generates are not the submission's own.
    "TORCHDYNAMO_DISABLE": "1",
    "PYTORCH_JIT": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
}


class ForkServer:
    """Any process that holds `socket` can start runners."""

    def __init__(self, language: KernelLanguage, models: Path | None = None) -> None:
        if language.extra:
            extras.require(language.extra)
        self._stack = contextlib.ExitStack()
        try:
            policy = confinement.Policy(self._stack.enter_context(confinement.private_folder()))
        except ValueError as error:
            self._stack.close()
            raise HostError(str(error)) from None
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Scrubbed before exec, so that no secret is anywhere in a runner's memory.
        environment = FEW_QUEUES | confinement.environment(policy) | SERVER_ENVIRONMENT
        environment |= offline_variables(models) if models else {}
        environment["TMPDIR"] = tempfile.gettempdir()
        arguments = [str(theirs.fileno()), language.name, *([str(models)] if models else []), str(policy.folder)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.fork_server", *arguments],
                env=environment,
                cwd="/",  # its own folder is empty and grows old, so a cleaner may remove it
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def keep_off(self, cores: set[int]) -> None:
        """With all that it forks, unless that leaves no core. A runner is still pinned to its judge's."""
        if others := os.sched_getaffinity(0) - cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid, others)

    def wake(self) -> bool:
        """Says whether it is alive. One that was left stopped would take every device out of service."""
        self._process.send_signal(signal.SIGCONT)
        return self._process.poll() is None

    def close(self) -> None:
        self.socket.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._stack.close()


class Machine:
    def __init__(self, settings: ScoringSettings, capability: str | None, workers: int) -> None:
        """`capability` is that of the GPU to build for, which may be on another machine. None means the CPU."""
        self._gpu = capability is not None
        self._language = language_for(settings, self._gpu)
        self._models = models_folder(settings)
        self._preparations = SharedCalls[Any]()
        self._server: ForkServer | None = None
        self._pool: JudgePool | None = None
        self._judges_cores: set[int] = set()
        self.builder = Builder(
            settings.cache_dir, capability=capability, workers=workers, cache_bytes=int(settings.cache_gb * 1e9)
        )
        self.preparer = Preparer(settings, self.builder, self._server_socket, workers)

    async def start_builds(self) -> None:
        """Makes what builds share. Raises HostError unless the known-good kernel can be built."""
        await run_all([self._canary(), self._probe()])

    async def start_judges(self, assignments: dict[str, Assignment]) -> tuple[JudgePool, DeviceInfo]:
        # A scout or a compiler on a judge's core would make honest claims look too short.
        self._judges_cores = {each.core for each in assignments.values() if each.gpu is not None}
        self.builder.keep_off(self._judges_cores)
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
        if self._server is None or not self._server.wake():
            if self._server is not None:
                self._server.close()
            self._server = ForkServer(self._language, self._models)
            self._server.keep_off(self._judges_cores)
        return self._server.socket

    async def _probe(self) -> str:
        return str(await self._preparations.call("probe", lambda: self.builder.build_library(PROBE_SOURCE)))

    async def _canary(self) -> Job:
        async def prepare() -> Job:
            self._server_socket()
            if self._language.builds_extensions:
                await self.builder.start(cuda=self._gpu)
            source, code = self._language.canary()
            submission = Submission(Problem(id="canary", name="canary", source=source), code)
            # Not under the user's deadlines, which are for judging kernels and not hosts.
            preparer = Preparer(ScoringSettings(), self.builder, self._server_socket, 1)
            try:
                await preparer.prepare(submission)
            except Rejected as rejected:
                raise HostError(
                    f"This host cannot build a known-good {self._language.name} kernel; `kernelbench-env doctor` "
                    f"checks what it needs.\n{rejected.feedback}"
                ) from None
            return Job(submission.problem, submission.code, tuple(submission.extensions), ScoringSettings().run_timeout)

        job: Job = await self._preparations.call("canary", prepare)
        return job
