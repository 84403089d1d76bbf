"""The pool's end of one judge process."""

import asyncio
import contextlib
import multiprocessing
import pickle
import signal
import socket
import sys
import types
from collections.abc import Iterator

from kernelbench_env.harness.channel import HEADER
from kernelbench_env.judge import judge_process
from kernelbench_env.judge.jobs import Assignment, Begin, Fault, Job, JobOutcome, Stage

# For the judge's own share of a job, which includes torch.compile of a whole network.
JUDGE_SECONDS = 900.0


class JudgeLink:
    def __init__(self, assignment: Assignment, server: socket.socket) -> None:
        self._socket, pool = socket.socketpair()
        self._cancel, cancel = socket.socketpair()
        self._socket.setblocking(False)
        self._seconds = JUDGE_SECONDS + 2 * assignment.settings.run_timeout
        self.stage = Stage()
        self._process = multiprocessing.get_context("spawn").Process(
            target=judge_process.main, args=(assignment, pool, cancel, server), name="judge", daemon=True
        )
        with pool, cancel, _bare_main():
            self._process.start()

    async def ask(self, message: Begin | Job) -> JobOutcome:
        """A judge that dies or stops answering is a fatal Fault."""
        loop, payload = asyncio.get_running_loop(), pickle.dumps(message)
        self.stage = Stage()
        try:
            async with asyncio.timeout(self._seconds):
                await loop.sock_sendall(self._socket, HEADER.pack(len(payload)) + payload)
                while True:
                    (size,) = HEADER.unpack(await self._read(HEADER.size))
                    reply: JobOutcome | Stage = pickle.loads(await self._read(size))
                    if not isinstance(reply, Stage):
                        return reply
                    self.stage = reply
        except TimeoutError:
            return Fault("The judge stopped answering.", fatal=True)
        except (EOFError, ConnectionError):
            await asyncio.to_thread(self._process.join, 5)
            code = self._process.exitcode
            # With no submission loaded, only the host or an operator kills a judge.
            from_outside = code == -signal.SIGKILL and not self.stage.submission
            return Fault(f"The judge died with exit code {code}.", fatal=True, shortage=from_outside)

    def cancel(self) -> None:
        """The job under way still gets its one outcome."""
        with contextlib.suppress(OSError):
            self._cancel.send(b"x")

    def close(self) -> None:
        """Its runners go with it: the fork server sees their leashes close."""
        self._process.kill()
        self._process.join(60)
        self._socket.close()
        self._cancel.close()

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := await asyncio.get_running_loop().sock_recv(self._socket, size - len(data))):
                raise EOFError
            data += piece
        return data


@contextlib.contextmanager
def _bare_main() -> Iterator[None]:
    """Spawn would import the user's script in the judge: slow at best, and a second trainer at worst."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
