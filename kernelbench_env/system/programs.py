"""Long-running programs beside this one, such as vLLM and a trainer. None outlives the block that started it."""

import asyncio
import contextlib
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from kernelbench_env.confinement.lifetime import ending_with_us
from kernelbench_env.errors import HostError

logger = logging.getLogger(__name__)

STOP_SECONDS = 10.0  # Modal gives a preempted container 30 s
_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 30.0
_LOG_LINES = 20
_SECRET_FLAG = re.compile(r"(--[\w.-]*[-_.](?:token|key))(=.*)?")


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: Path | None

    @property
    def status(self) -> int | None:
        """As a shell gives it: 128 + N after signal N. None while it runs."""
        code = self.process.poll()
        return code if code is None or code >= 0 else 128 - code

    def failure(self, remark: str = "") -> HostError:
        code = self.process.returncode
        names = {number.value: number.name for number in signal.Signals}  # most real-time signals have none
        how = f"was killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"ended with status {code}"
        how += remark and f", {remark}"
        if not self.log:
            return HostError(f"{self.name} {how}.")
        with self.log.open(errors="replace") as lines:
            last = "".join(f"  {line.rstrip()[:300]}\n" for line in deque(lines, _LOG_LINES))
        return HostError(f"{self.name} {how}. Its last lines:\n{last}The whole log is {self.log}")


@contextlib.contextmanager
def started(
    name: str,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    *,
    folder: str | None = None,
    log: Path | None = None,
) -> Iterator[Program]:
    """Its output is appended to `log`, or else goes where ours does."""
    with log.open("ab", buffering=0) if log else contextlib.nullcontext() as output:
        if output:
            output.write(f"$ {shlex.join(_without_secrets(arguments))}\n".encode())
        try:
            process = subprocess.Popen(
                arguments,
                env=variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            raise HostError(f"Cannot run {shlex.quote(arguments[0])}: {error.strerror}.") from None
    with process, ending_with_us(process.pid):
        try:
            yield Program(name, process, log)
        finally:
            # The whole group gets the time, since the shell that leads it dies before a trainer has saved.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                deadline = time.monotonic() + STOP_SECONDS
                while time.monotonic() < deadline and _alive(process.pid):
                    time.sleep(0.05)
                os.killpg(process.pid, signal.SIGKILL)


def _alive(group: int) -> bool:
    """Zombies do not count: in a container without an init process, nothing ever reaps an orphan."""
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _without_secrets(arguments: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *arguments], arguments, strict=False):
        if (flag := _SECRET_FLAG.fullmatch(word)) and flag[2]:
            yield f"{flag[1]}=HIDDEN"
        elif (flag := _SECRET_FLAG.fullmatch(before)) and not flag[2] and not word.startswith("--"):
            yield "HIDDEN"
        else:
            yield word


async def first_to_end(*programs: Program) -> Program:
    while not (ended := _ended(programs)):
        await asyncio.sleep(_POLL_SECONDS)
    return ended


async def ended_before_answer(url: str, *programs: Program) -> Program | None:
    """Waits until the first program answers at the URL. Gives up on any of them that ends meanwhile, and returns it."""
    began, reminders = time.monotonic(), 0
    async with httpx.AsyncClient(trust_env=False) as client:
        while not (ended := _ended(programs)):
            with contextlib.suppress(httpx.TransportError):
                if (await client.get(url)).status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    return None
            if (waited := time.monotonic() - began) >= reminders * _REMINDER_SECONDS:
                logger.info("Waiting for %s at %s%s.", programs[0].name, url, f" ({waited:.0f} s)" if reminders else "")
                reminders += 1
            await asyncio.sleep(_POLL_SECONDS)
    return ended


def atropos_api(port: int) -> list[str]:
    """What `run-api` starts, without its line for every poll."""
    server = [sys.executable, "-m", "uvicorn", "atroposlib.api:app"]
    return [*server, "--host", "127.0.0.1", "--port", str(port), "--no-access-log"]


def on_gpus(numbers: Sequence[int]) -> dict[str, str]:
    """The variables that show a program only these, of the GPUs that this process sees."""
    ours = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    names = [ours[number] if number < len(ours) and ours[number] else str(number) for number in numbers]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _ended(programs: Sequence[Program]) -> Program | None:
    return next((program for program in programs if program.status is not None), None)
