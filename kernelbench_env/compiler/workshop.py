"""Running confined compilers under one deadline. Everything here blocks, so it is called from worker threads."""

import contextlib
import os
import re
import select
import shutil
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from kernelbench_env import confinement
from kernelbench_env.compiler import diagnostics
from kernelbench_env.confinement.lifetime import ending_with_us
from kernelbench_env.errors import HostError

MAX_OUTPUT_BYTES = 1 << 20
MIN_FREE_BYTES = 64 << 20
# For each process. They are the same on every host, as verdicts should be, and a small host runs fewer builds at once.
# Torch's own headers take g++ 0.3 GiB in their light form and 1.5 GiB whole, and take nvcc 4.2 GiB.
LIGHT_BYTES, FAST_BYTES, STOCK_BYTES = 3 << 29, 3 << 30, 8 << 30
# Importing torch would start a thread for each core, whose reserved memory counts against the limit.
_VARIABLES = {"LC_ALL": "C", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_POLL_SECONDS = 0.05
_HELD_UP_SECONDS = 2.0
_PATIENCE = 3  # deadlines that a build may spend waiting for a core
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_NO_MEMORY = re.compile(
    r"^(?:virtual memory exhausted|[\w+ ]+: out of memory|ptxas fatal +: Memory allocation"
    r"| +what\(\): +std::bad_alloc)",
    re.MULTILINE,
)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")


class Stopped(Exception):
    """The job was cancelled or ran out of time, and its compilers are gone."""


class Aborted(HostError):
    """A command was killed or lost its folder. A submission can bring that about, or print the words for it."""


class OutOfMemory(Aborted):
    """A command reached its limit."""


class BuildJob:
    """The deadline, the cancellation and the CPU time of one build."""

    def __init__(self, timeout: float = float("inf"), cancelled: threading.Event | None = None) -> None:
        self.cancelled = cancelled or threading.Event()
        self.cpu_seconds = 0.0
        self._timeout = timeout
        self._patience = _PATIENCE * timeout
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def late(self) -> bool:
        return self.seconds > self._timeout

    def check(self) -> None:
        if self.cancelled.is_set() or self.late:
            raise Stopped

    def excuse(self, seconds: float) -> None:
        """That much of the time so far was not the submission's doing."""
        self._started += seconds

    def excuse_waiting(self, leader: int) -> None:
        """Compilers have the lowest priority, so a busy host starves them. One that merely sleeps is not excused."""
        used, wants_a_core = self.cpu_seconds, False
        with contextlib.suppress(psutil.Error):
            for process in (first := psutil.Process(leader), *first.children(recursive=True)):
                used += sum(process.cpu_times()[:4])  # with the children that it has reaped
                wants_a_core |= process.status() == psutil.STATUS_RUNNING
        if wants_a_core and (waited := min(self.seconds - used, self._patience)) > 0:
            self._patience -= waited
            self.excuse(waited)

    @contextlib.contextmanager
    def aside(self) -> Iterator["BuildJob"]:
        """A job for work that is not this submission's doing. Its time is not charged to this one."""
        other = BuildJob(cancelled=self.cancelled)
        try:
            yield other
        finally:
            self.excuse(other.seconds)

    @contextlib.contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Takes a lock that other processes respect, and that the system releases if its holder is killed."""
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path)
        while not lock.is_locked:
            self.check()
            with contextlib.suppress(Timeout):
                lock.acquire(timeout=_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()


@dataclass(frozen=True)
class CommandResult:
    ok: bool
    output: str


@dataclass(frozen=True)
class Workshop:
    """A private folder, and the only place where its commands can write."""

    job: BuildJob
    policy: confinement.Policy
    variables: Mapping[str, str]

    @property
    def folder(self) -> Path:
        return self.policy.folder

    def check_folder(self) -> None:
        if not self.folder.exists():
            raise Aborted("The build's folder was removed.")

    def write(self, name: str, text: str) -> None:
        self.check_folder()
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # an earlier command may have left a link by this name
        with path.open("x", encoding="utf-8") as file:
            file.write(text)

    def copy_out(self, name: str, destination: Path, max_bytes: float = float("inf")) -> bool:
        """Copies what a command wrote, provided that it is a plain file of a sane size."""
        try:
            descriptor = os.open(self.folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > max_bytes:
                return False
            with destination.open("wb") as copy:
                left = status.st_size
                while left and (chunk := os.read(descriptor, min(left, 1 << 22))):
                    left -= copy.write(chunk)
            return not left
        finally:
            os.close(descriptor)

    def run(self, argv: Sequence[str], memory_bytes: int = STOCK_BYTES) -> CommandResult:
        self.job.check()
        self.check_folder()
        variables = confinement.environment(self.policy)
        path = os.pathsep.join(filter(None, [self.variables.get("PATH"), variables.get("PATH")]))
        process = subprocess.Popen(
            confinement.command(replace(self.policy, memory_bytes=memory_bytes), list(argv)),
            cwd=self.folder,
            env={**variables, **self.variables, "PATH": path, **_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        with process:
            try:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PGRP, process.pid, 19)
                with ending_with_us(process.pid):
                    output = self._read(process)
            finally:
                _kill_tree(process.pid)
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
                self.job.cpu_seconds += usage.ru_utime + usage.ru_stime
        if process.returncode:
            self._check_host(process.returncode, output)
            if _NO_MEMORY.search(output):
                raise OutOfMemory(
                    f"The compiler ran out of its {memory_bytes / 2**30:g} GiB of memory. "
                    "Expand less code through macros, templates and unrolling."
                )
        return CommandResult(process.returncode == 0, output)

    def must_run(self, argv: Sequence[str], purpose: str) -> str:
        """Runs a command on our own code, so that a failure can only be the host's."""
        result = self.run(argv)
        if not result.ok:
            lines = result.output.splitlines()
            errors = [line for line in lines if "error" in line.lower()][:5] or lines[-10:]
            raise HostError("\n".join([f"This host cannot {purpose}:", *errors]))
        return result.output

    def _read(self, process: subprocess.Popen[bytes]) -> str:
        """Returns once the process has ended. It is left unreaped, so that its id cannot be reused before the kill."""
        assert process.stdout is not None
        output = bytearray()
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        while True:
            if self.job.late:
                self.job.excuse_waiting(process.pid)
            self.job.check()
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            # Time in which the compiler or this process was stopped would run the submission's deadline out.
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGCONT)
            began = time.monotonic()
            ready = poller.poll(0 if ended else _POLL_SECONDS * 1000)
            if (waited := time.monotonic() - began) > _HELD_UP_SECONDS:
                self.job.excuse(waited)
            if ready and (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                output += chunk[: MAX_OUTPUT_BYTES - len(output)]
            elif ended:
                return output.decode(errors="replace")
            elif ready:
                time.sleep(0.002)

    def _check_host(self, code: int, output: str) -> None:
        self.check_folder()
        if -code in _OUTSIDE_SIGNALS or (diagnostics.KILLED.search(output) and not diagnostics.names_an_error(output)):
            raise Aborted("The compiler was killed, perhaps for the memory that it took.")
        # A submission can print any words with #error, so the disk is asked too. A compiler removes what it
        # could not finish, which is why a disk that was reported full may have some room again.
        lacking = MIN_FREE_BYTES * (16 if _DISK_FULL.search(output) else 1) - shutil.disk_usage(self.folder).free
        if lacking > 0 and lacking > _size(self.folder):  # or else the build filled it
            raise HostError(f"The disk that holds {self.folder.parent} is full.")


def _size(folder: Path) -> int:
    return sum(os.lstat(name, dir_fd=at).st_size for _, _, names, at in os.fwalk(folder) for name in names)


@contextlib.contextmanager
def workshop(
    job: BuildJob, readable: Sequence[Path] = (), variables: Mapping[str, str] | None = None
) -> Iterator[Workshop]:
    with confinement.private_folder() as folder:
        yield Workshop(job, confinement.Policy(folder=folder, readable=tuple(readable)), variables or {})


def _kill_tree(leader: int) -> None:
    """Where the host cannot stop it, ninja gives each compiler a process group of its own."""
    groups = {leader}
    if os.waitid(os.P_PID, leader, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        with contextlib.suppress(OSError, psutil.Error):
            os.killpg(leader, signal.SIGSTOP)
            for child in psutil.Process(leader).children(recursive=True):
                with contextlib.suppress(OSError):
                    groups.add(os.getpgid(child.pid))
    for group in groups - {os.getpgrp()}:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def undefined_symbols(shop: Workshop, file: str, *options: str) -> list[str] | None:
    """None if the file is not an object file, or if the list may have been cut short."""
    result = shop.run(["nm", "--undefined-only", *options, f"./{file}"])
    if not result.ok or len(result.output) > MAX_OUTPUT_BYTES // 2:
        return None
    return re.findall(r"^\s+[Uwv] ([^@\n]+)", result.output, re.MULTILINE)


def functions_among(symbols: Collection[str], functions: Collection[str]) -> list[str]:
    """Those of `functions` that are among the mangled symbols as C++ functions outside any namespace."""
    prefixes = {f"_Z{len(name)}{name}": name for name in functions}
    return [name for prefix, name in prefixes.items() if any(symbol.startswith(prefix) for symbol in symbols)]
