"""What the entry points of `modal_deploy.py` do in their containers.

Every process that a job starts has ended when it returns, and the volume has been committed.
"""

import asyncio
import contextlib
import gzip
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelbench_env import scorers
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine import devices
from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.problem import Problem
from kernelbench_env.submission import extract_code
from kernelbench_env.system.programs import Program, atropos_api, ended_before_answer, first_to_end, on_gpus, started
from kernelbench_env.system.tasks import run_blocking
from kernelbench_env.verdict import Record, Status

PROGRAM = (sys.executable, "-m", "kernelbench_env")
COMMIT_SECONDS = 60.0
MAX_FILES_BYTES = 256 << 20

_GPU_MARK = re.compile(r'^[^"\n]*mark\.gpu', re.MULTILINE)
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
    with _committing(commit), tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Program:
            variables = os.environ | {"RUN_DIR": str(run_dir), "OUTPUT_DIR": str(output), **variables}
            return stack.enter_context(started(name, arguments, variables, folder=folder))

        if job.files:
            with tarfile.open(fileobj=io.BytesIO(job.files)) as archive:
                archive.extractall(folder, filter="data")
        return run_blocking(_run(job, run_dir, start))


async def _run(job: ModalJob, run_dir: Path, start: Callable[[str, Sequence[str], Mapping[str, str]], Program]) -> int:
    split = job.gpus - job.scoring_gpus
    for_user, for_scorer = (on_gpus(range(split)), on_gpus(range(split, job.gpus))) if job.scoring_gpus else ({}, {})
    command = ["bash", "-c", job.command]
    if job.nsys:  # %n counts up, so that a second run keeps the first one's report
        command = ["nsys", "profile", "--output", str(run_dir.with_name("output") / "profile%n"), *command]
    arguments = [*PROGRAM, *job.environment, "--env.run_dir", str(run_dir)]

    if job.compile and (status := await _status(start("--compile", ["bash", "-c", job.compile], for_user))):
        return status
    if job.api_port:
        api = start("the Atropos API", atropos_api(job.api_port), for_user)
        if await ended_before_answer(f"http://127.0.0.1:{job.api_port}/", api):
            raise api.failure()
    if not job.environment:
        return await _status(start("--command", command, for_user))
    if job.environment[0] == "train":  # it starts the rest, and shares out the GPUs
        return await _status(start("--environment", arguments, {}))

    if job.environment[0] == "scorer":  # the command is its client, so it comes second
        environment = start("--environment", arguments, for_scorer)
        if any([await ended_before_answer(url, environment) for url in job.after]):
            return await _status(environment) or 1
        user = start("--command", command, for_user)
    else:  # the command starts the inference server, so it comes first
        user = start("--command", command, for_user)
        if any([await ended_before_answer(url, user) for url in job.after]):
            return await _status(user)
        environment = start("--environment", arguments, for_scorer)
    if await first_to_end(user, environment) is environment and environment.status:
        return environment.status  # a trainer would wait for its next batch for ever
    return await _status(user)


async def _status(program: Program) -> int:
    return (await first_to_end(program)).status or 0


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


def gpu_tests(folder: Path, arguments: Sequence[str]) -> int:
    """`folder` holds the tests but not the package, so they import the installed wheel."""
    if not devices.visible_gpus():
        raise HostError("No GPU is visible, so every test would be skipped.")
    # The other modules are not even imported: they may need the manual, or extras that the image lacks.
    others = [f"--ignore={path}" for path in folder.rglob("test_*.py") if not _GPU_MARK.search(path.read_text())]
    return subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", *others, *arguments], cwd=folder)


def inspect(volume: Path, name: str, arguments: Sequence[str]) -> int:
    folder = run_folder(volume, name)
    if not folder.is_dir():
        names = ", ".join(sorted(run.parent.name for run in volume.glob("*/run"))) or "none"
        raise InputError(f"The volume has no run named {name}. It has: {names}.")
    return subprocess.call([*PROGRAM, "inspect", str(folder), *arguments], cwd=folder.parent)


async def score(problem_json: str, completion: str, settings_json: str, profile: bool) -> dict[str, Any]:
    """Plain data: `error`, or `verdict`, with `trace` or `trace_error` if a correct solution was to be profiled."""
    problem, settings = Problem.model_validate_json(problem_json), ScoringSettings.model_validate_json(settings_json)
    try:
        async with scorers.open_scorer(settings) as scorer:
            verdict = await scorer.score(problem, completion)
    except KernelBenchEnvError as error:
        return {"error": str(error)}
    result: dict[str, Any] = {"verdict": verdict.model_dump_json()}
    if profile and verdict.status is Status.CORRECT:
        try:
            result["trace"] = await asyncio.to_thread(trace, problem, extract_code(completion) or "", settings)
        except HostError as error:
            result["trace_error"] = str(error)
    return result


def trace(problem: Problem, code: str, settings: ScoringSettings) -> bytes:
    """A gzipped Chrome trace. The code runs unconfined, so this is for a container that holds nothing else."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "problem.py").write_text(problem.source)
        (folder / "solution.py").write_text(code)
        command = [sys.executable, "-m", "kernelbench_env.runner.profiling", settings.precision]
        seconds = settings.build_timeout + settings.run_timeout
        try:
            errors = subprocess.run(command, cwd=folder, capture_output=True, timeout=seconds).stderr
        except subprocess.TimeoutExpired:
            raise HostError(f"Profiling took over {seconds:g} s.") from None
        with contextlib.suppress(OSError):
            return gzip.compress((folder / "trace.json").read_bytes())
        raise HostError(f"Profiling failed: {errors.decode(errors='replace')[-1000:]}")
