"""A user's command in a container, with or without the environment beside it.

Every process that a job starts has ended when it returns, and the volume has been committed.
"""

import contextlib
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.verdict import Record

PROGRAM = (sys.executable, "-m", "kernelbench_env")
COMMIT_SECONDS = 60.0
STOP_SECONDS = 10.0  # Modal gives a preempted container 30 s
MAX_FILES_BYTES = 256 << 20

_LEFT_OUT = {".git", ".venv", "__pycache__"}


class ModalJob(Record):
    name: str
    command: str
    compile: str = ""
    nsys: bool = False
    files: bytes = b""
    gpus: int = 0
    scoring_gpus: int = 0  # the last of `gpus`
    environment: tuple[str, ...] = ()  # the arguments of kernelbench-env
    api_port: int | None = None  # where to start the Atropos API
    after: tuple[str, ...] = ()  # URLs that must answer before the environment starts


def run_folder(volume: Path, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"A run's name takes letters, digits, `.`, `_` and `-`. Got {name!r}.")
    return volume / name / "run"


def pack(folder: Path) -> bytes:
    if not folder.is_dir():
        raise InputError(f"--files: {folder} is not a folder.")
    packed, size = io.BytesIO(), 0

    def wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal size
        if Path(entry.name).name in _LEFT_OUT or not (entry.isfile() or entry.isdir()):
            return None
        size += entry.size
        if size > MAX_FILES_BYTES:
            raise InputError(f"--files: {folder} is over {MAX_FILES_BYTES >> 20} MiB. Put data on the volume.")
        return entry

    try:
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            archive.add(folder.resolve(), ".", filter=wanted)
    except OSError as error:
        raise InputError(f"--files: {error}") from None
    return packed.getvalue()


def run_job(job: ModalJob, volume: Path, commit: Callable[[], object]) -> int:
    """Gives the command's exit status, or the environment's if that failed. Run again, it finds the same folders."""
    run_dir = run_folder(volume, job.name)
    output = run_dir.with_name("output")
    output.mkdir(parents=True, exist_ok=True)
    for_scorer = os.environ | {"RUN_DIR": str(run_dir), "OUTPUT_DIR": str(output)}
    for_user = dict(for_scorer)
    if job.scoring_gpus:
        numbers = list(map(str, range(job.gpus)))
        for_user["CUDA_VISIBLE_DEVICES"] = ",".join(numbers[: -job.scoring_gpus])
        for_scorer["CUDA_VISIBLE_DEVICES"] = ",".join(numbers[-job.scoring_gpus :])
        for_user["CUDA_DEVICE_ORDER"] = for_scorer["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    command = ["bash", "-c", job.command]
    if job.nsys:  # %n counts up, so that a second run keeps the first one's report
        command = ["nsys", "profile", "--output", str(output / "profile%n"), *command]

    with _committing(commit), tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(arguments: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
            return stack.enter_context(_process(arguments, variables, folder))

        if job.files:
            with tarfile.open(fileobj=io.BytesIO(job.files)) as archive:
                archive.extractall(folder, filter="data")
        if job.compile and (status := start(["bash", "-c", job.compile], for_user).wait()):
            return _exit_status(status)
        if job.api_port:
            api = [sys.executable, "-m", "uvicorn", "atroposlib.api:app", "--host", "127.0.0.1", "--no-access-log"]
            server = start([*api, "--port", str(job.api_port)], for_user)
            if not _wait_for([f"http://127.0.0.1:{job.api_port}/"], server):
                raise HostError("The Atropos API did not start.")
        if not job.environment:
            return _exit_status(start(command, for_user).wait())

        arguments = [*PROGRAM, *job.environment, "--env.run_dir", str(run_dir)]
        if job.environment[0] == "scorer":  # the command is its client, so it comes second
            environment = start(arguments, for_scorer)
            if not _wait_for(job.after, environment):
                return _exit_status(environment.wait()) or 1
            user = start(command, for_user)
        else:  # the command starts the inference server, so it comes first
            user = start(command, for_user)
            if not _wait_for(job.after, user):
                return _exit_status(user.wait())
            environment = start(arguments, for_scorer)
        while user.poll() is None:
            if environment.poll():  # a trainer would wait for its next batch for ever
                return _exit_status(environment.returncode)
            time.sleep(0.2)
        return _exit_status(user.returncode)


def _exit_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _wait_for(urls: Sequence[str], process: subprocess.Popen[bytes]) -> bool:
    """False if the process that was to serve them ends first."""
    for url in urls:
        print(f"Waiting for {url}", file=sys.stderr, flush=True)
        while not _answers(url):
            if process.poll() is not None:
                return False
            time.sleep(0.5)
    return True


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).status_code != 503
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def _process(arguments: Sequence[str], variables: Mapping[str, str], folder: str) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(arguments, env=variables, cwd=folder, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        raise HostError(f"Cannot run {shlex.quote(arguments[0])}: {error.strerror}.") from None
    try:
        yield process
    finally:
        # The whole group gets the time, since the shell that leads it dies before a trainer has saved.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + STOP_SECONDS
            while time.monotonic() < deadline:
                process.poll()
                os.killpg(process.pid, 0)
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def _committing(commit: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def regularly() -> None:
        while not done.wait(COMMIT_SECONDS):
            try:
                commit()
            except Exception as error:  # the next one saves the same files
                print(f"The volume could not be committed: {error}", file=sys.stderr, flush=True)

    thread = threading.Thread(target=regularly, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        commit()
