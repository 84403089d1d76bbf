"""The pool's end of one judge process. Problems run there, so it is confined, and what it says is only data."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import psutil

from kernelbench_env import confinement
from kernelbench_env.confinement.lifetime import ending_with_us
from kernelbench_env.engine import judge_process
from kernelbench_env.engine.host import memory_bytes
from kernelbench_env.engine.models import models_folder, offline_variables
from kernelbench_env.harness.messages import HEADER, NeedsBuild
from kernelbench_env.judge.jobs import (
    FEW_QUEUES,
    MAX_OUTCOME_BYTES,
    SINGLE_THREADED,
    Again,
    Assignment,
    Begin,
    Cancel,
    Done,
    Fault,
    Job,
    JobOutcome,
    Stage,
    decoded,
)
from kernelbench_env.judge.runners import (
    MAX_RESIDENT_BYTES,
    MOST_STRETCH,
    OUTSIDE_SIGNALS,
    POLL_SECONDS,
    BuildLost,
    with_library,
)
from kernelbench_env.verdict import Audit, DeviceInfo, Verdict

# For the judge's own share of a job, which includes torch.compile of a whole network.
JUDGE_SECONDS = 900.0
# For one step of a problem's own code, such as loading it, or trying one distribution of inputs.
PROBLEM_SECONDS = 300.0
MEMORY_SHARE = 0.75  # of the host's, so that a problem is stopped before the host has to choose a victim
LAST_WORDS_BYTES = 2000


class _Lost(Exception):
    """The judge cannot go on, for this reason."""


class _TooLarge(_Lost):
    pass


class JudgeLink:
    def __init__(self, assignment: Assignment, server: socket.socket) -> None:
        self._assignment, self._server = assignment, server
        self.stage = Stage()
        self.was_killed = self._cancelled = False
        self._memory_bytes = int(MEMORY_SHARE * memory_bytes())
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as theirs:
            self._folder = stack.enter_context(confinement.private_folder())
            (self._socket, pool), (self._cancel, cancel) = socket.socketpair(), socket.socketpair()
            for ours, other in ((self._socket, pool), (self._cancel, cancel)):
                stack.enter_context(ours)
                theirs.enter_context(other)
            printed, output = os.pipe()
            theirs.callback(os.close, output)
            self._last_words = bytearray()
            self._output = threading.Thread(
                target=_pass_on, args=(printed, self._last_words), name="judge's output", daemon=True
            )
            self._output.start()
            self._socket.setblocking(False)
            self._cancel.setblocking(False)
            self._process = self._start([pool.fileno(), cancel.fileno(), server.fileno()], output)
            stack.callback(self._reap)
            stack.enter_context(ending_with_us(self._process.pid, self._folder))
            stack.callback(self._kill)
            self._stack = stack.pop_all()

    def _start(self, descriptors: list[int], output: int) -> subprocess.Popen[bytes]:
        """Under a runner's policy with more room: its tensors, and the file that shares them, may fill the host."""
        gpu, models = self._assignment.gpu, models_folder(self._assignment.settings)
        room = MAX_RESIDENT_BYTES + memory_bytes()
        policy = confinement.Policy(
            self._folder, (models,), gpu=gpu is not None, memory_bytes=room, file_bytes=room, chooses_cores=True
        )
        variables = FEW_QUEUES | confinement.environment(policy) | SINGLE_THREADED | offline_variables(models)
        variables |= {"CUDA_VISIBLE_DEVICES": gpu or "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        del variables["PYTORCH_NVML_BASED_CUDA_CHECK"]  # the judge must learn whether CUDA itself starts
        return subprocess.Popen(
            [sys.executable, "-P", "-m", judge_process.__name__, *map(str, descriptors), policy.to_json()],
            env=variables,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            process_group=0,
        )

    def works_with(self, server: socket.socket) -> bool:
        return server is self._server and self._exit_code() is None and self._folder.exists()

    async def begin(self, probe: str) -> JobOutcome:
        copy = confinement.write_file(self._folder, "probe.so", Path(probe).read_bytes())
        outcomes = await self._exchange(Begin(self._assignment, str(copy)), (DeviceInfo,), 1)
        return await self._explained(outcomes[0])

    async def ask(self, jobs: Sequence[Job]) -> list[JobOutcome]:
        """Outcomes for at least the first. A judge that dies, hangs or takes too much memory is one fatal Fault."""
        self.stage, self._cancelled = Stage(), False
        loaded = []
        try:
            for job in jobs:
                loaded.append(replace(job, extensions=tuple(map(with_library, job.extensions))))
        except BuildLost as lost:
            if not loaded:
                return [Fault(str(lost), shortage=True)]
        expected = (Audit,) if jobs[0].code is None else (Verdict, NeedsBuild, Again)
        outcomes = await self._exchange(loaded, expected, len(loaded))
        failed = isinstance(first := outcomes[0], Fault) or (isinstance(first, Audit) and not first.trainable)
        if failed and not self._folder.exists():
            return [Fault("The judge's folder was removed.", fatal=True, shortage=True)]
        return outcomes

    def cancel(self) -> None:
        """Stops the whole batch that is under way, whose outcome may then be `Cancel`."""
        self._cancelled = True
        with contextlib.suppress(OSError):
            self._cancel.send(b"x")

    def close(self) -> None:
        """Its runners go with it: the fork server sees their leashes close."""
        self._stack.close()

    async def _exchange(self, message: Begin | list[Job], expected: tuple[type, ...], most: int) -> list[JobOutcome]:
        talking = asyncio.create_task(self._talk(message, expected, most))
        try:
            await self._watch(talking, most)
            return talking.result()
        except _Lost as lost:
            fault = self._fault(str(lost), its_doing=True)
            return [replace(fault, shortage=isinstance(lost, _TooLarge) and not self.stage.problem)]
        except (EOFError, ConnectionError):
            code = await self._ending()
            self.was_killed = -(code or 0) in OUTSIDE_SIGNALS
            # With no submission loaded, it is mostly the host or an operator that kills a judge.
            from_outside = self.was_killed and not self.stage.submission
            fault = self._fault(f"died with exit code {code}", its_doing=code is None or code >= 0)
            return [replace(fault, shortage=from_outside)]
        finally:
            talking.cancel()
            await asyncio.gather(talking, return_exceptions=True)

    async def _explained(self, start: JobOutcome) -> JobOutcome:
        """Adds what a judge printed to its failure to start. Later, that may be a problem's, and not for a model."""
        if not isinstance(start, Fault):
            return start
        self._kill()
        await asyncio.to_thread(self._output.join, 5)
        printed = self._last_words.decode(errors="replace").strip()
        return replace(start, message=f"{start.message}\nIt printed:\n{printed}") if printed else start

    def _fault(self, what: str, its_doing: bool) -> Fault:
        """Inputs that a problem cannot take are skipped, which leaves the problem itself in."""
        if not self.stage.problem:
            return Fault(f"The judge {what}.", fatal=True)
        return Fault(f"The problem's code {what}.", fatal=True, of_problem=its_doing and not self.stage.distribution)

    async def _talk(self, message: Begin | list[Job], expected: tuple[type, ...], most: int) -> list[JobOutcome]:
        payload, outcomes = pickle.dumps(message), list[JobOutcome]()
        await asyncio.get_running_loop().sock_sendall(self._socket, HEADER.pack(len(payload)) + payload)
        while True:
            (size,) = HEADER.unpack(await self._read(HEADER.size))
            reply = decoded(await self._read(size)) if size <= MAX_OUTCOME_BYTES else None
            if isinstance(reply, Stage):
                self.stage = reply
                await asyncio.sleep(0)  # a stream of these must not hold up the loop
            elif isinstance(reply, Done) and outcomes:
                return outcomes
            elif len(outcomes) < most and type(reply) in (*expected, Fault, *[Cancel] * self._cancelled):
                outcomes.append(cast(JobOutcome, reply))
            else:
                raise _Lost("wrote to the grader's channel")

    async def _watch(self, talking: asyncio.Task[list[JobOutcome]], jobs: int) -> None:
        """Returns when the talk is over. Time in which this process was held up does not count."""
        settings = self._assignment.settings
        job_limit = JUDGE_SECONDS + jobs * MOST_STRETCH * settings.run_timeout
        step_limit = max(PROBLEM_SECONDS, 2 * settings.run_timeout) if settings.baseline == "eager" else job_limit
        stage, seconds, step_began = self.stage, 0.0, 0.0
        while True:
            began = time.monotonic()
            await asyncio.wait([talking], timeout=POLL_SECONDS)
            if talking.done():
                return
            seconds += min(time.monotonic() - began, 4 * POLL_SECONDS)
            if stage is not self.stage:
                stage, step_began = self.stage, seconds
            if seconds > job_limit or (stage.problem and seconds - step_began > step_limit):
                raise _Lost(f"gave no answer for {seconds - step_began:.0f} s")
            if self._resident_bytes() > self._memory_bytes:
                raise _TooLarge(f"took over {self._memory_bytes / 2**30:.1f} GiB of host memory")
            if self._exit_code() is not None:
                self._kill()  # a child of it may hold the socket open

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := await asyncio.get_running_loop().sock_recv(self._socket, size - len(data))):
                raise EOFError
            data += piece
        return bytes(data)

    def _resident_bytes(self) -> int:
        try:
            memory = psutil.Process(self._process.pid).memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - memory.shared)

    async def _ending(self) -> int | None:
        deadline = time.monotonic() + 5
        while (code := self._exit_code()) is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return code

    def _exit_code(self) -> int | None:
        """Leaves it unreaped, so that its id cannot be reused before the kill."""
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def _kill(self) -> None:
        for kill in (os.killpg, os.kill):  # without seccomp, it can leave its group
            with contextlib.suppress(ProcessLookupError):
                kill(self._process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self._kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(60)


def _pass_on(printed: int, last_words: bytearray) -> None:
    """Given our own stderr, a problem could rewrite the log or read the terminal behind it."""
    with open(printed, "rb", buffering=0) as pipe:
        while text := pipe.read(1 << 16):
            last_words[:] = (last_words + text)[-LAST_WORDS_BYTES:]
            with contextlib.suppress(OSError):
                os.write(2, text)
