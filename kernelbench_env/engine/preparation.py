"""Getting a submission ready away from the device: finding out what it wants built, and building that."""

import asyncio
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kernelbench_env.compiler.builder import Builder, BuildFailure
from kernelbench_env.compiler.flags import handicap
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine import host
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import DryRun, Extension, Interrupted, Load, NeedsBuild, Scout, Target
from kernelbench_env.judge.runners import BuildWanted, Disturbed, Rejected, RunnerProcess
from kernelbench_env.problem import Problem
from kernelbench_env.verdict import DEEP, Depth, Status

MAX_EXTENSIONS = 16
IMPORT_SECONDS, DRY_RUN_SECONDS, PACKING_SECONDS = 20.0, 5.0, 5.0


@dataclass
class Submission:
    """Code on its way to a verdict."""

    problem: Problem
    code: str
    depth: Depth = "grade"
    extensions: list[Extension] = field(default_factory=list)
    compiled: bytes = b""
    stopped_at: str = ""  # why its dry run ended early, if it did
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Preparer:
    def __init__(
        self, settings: ScoringSettings, builder: Builder, server: Callable[[], socket.socket], workers: int
    ) -> None:
        self._settings, self._builder, self._server = settings, builder, server
        rules = settings.protocol, settings.precision, settings.gradients
        self._target = Target(builder.capability, *rules) if builder.capability else None
        self._scouts = asyncio.Semaphore(workers)

    async def prepare(self, submission: Submission) -> None:
        """Builds what the code asks for when it is imported. Raises Rejected."""
        while need := await self._scout(submission):
            spent = submission.seconds["build"]
            try:
                await self.build(submission, need, on_device=False)
            except Rejected:
                if not need.guessed:
                    raise
                submission.seconds["build"] = spent  # the device will ask for the true one
                return

    async def build(self, submission: Submission, need: NeedsBuild, on_device: bool) -> None:
        if len(submission.extensions) >= MAX_EXTENSIONS:
            raise Rejected(Status.COMPILE_ERROR, f"It builds more than {MAX_EXTENSIONS} extensions.")
        limit = self._settings.build_timeout
        left = max(limit - submission.seconds["build"], 0.001)
        request, files = need.request, dict[str, str]()
        if submission.depth in DEEP and request.with_cuda:  # so that the sanitizer can name lines
            request, files = (
                request.model_copy(update={"cuda_cflags": (*request.cuda_cflags, "-lineinfo")}),
                request.files(),
            )
        built = await self._builder.build(request, timeout=left, source=submission.code)
        submission.seconds["build"] += built.seconds
        if isinstance(built, BuildFailure):
            if built.timed_out:
                raise Rejected(Status.TIMEOUT, f"The build took more than {limit:g} s.")
            raise Rejected(Status.COMPILE_ERROR, built.message)
        position = need.position if on_device else None
        found = str(built.path), built.module_name, built.imports, position, built.digest
        submission.extensions.append(Extension(need.request.key, *found, handicap(request), tuple(files.items())))

    async def _scout(self, submission: Submission) -> NeedsBuild | None:
        async with self._scouts:
            cancel, interrupt = socket.socketpair()
            # A thread of its own: scouts that hang would fill the default pool, on which all other work waits.
            thread = ThreadPoolExecutor(1, thread_name_prefix="scout")
            with cancel:  # closing it stops the thread
                scouting = thread.submit(self._import_once, submission, self._server(), interrupt)
                thread.shutdown(wait=False)
                try:
                    need = await asyncio.wrap_future(scouting)
                except Rejected:
                    if shortage := await host.shortage():
                        raise HostError(shortage) from None
                    raise
        # Sources that change at each import are left to the device, which takes its builds by position.
        return None if need is not None and need.position < len(submission.extensions) else need

    def _import_once(
        self, submission: Submission, server: socket.socket, interrupt: socket.socket
    ) -> NeedsBuild | None:
        with interrupt:
            runner, submission.stopped_at = RunnerProcess(server, interrupt), ""
            started = time.monotonic()
            try:
                extensions = runner.hand_over(submission.code, submission.extensions)
                runner.send(Scout(Load(submission.problem.source, extensions), self._target))
                seconds = min(self._settings.run_timeout, max(IMPORT_SECONDS, self._settings.run_timeout / 3))
                if self._target is None:
                    runner.expect(seconds, seconds)
                    runner.reply()
                else:
                    runner.expect(seconds, seconds + self._settings.build_timeout)  # it may compile already
                    runner.reply()
                    self._dry_run(runner, submission)
            except BuildWanted as wanted:
                return wanted.need
            except Rejected as rejected:
                # Any other failure may come from there being no GPU here, so the device decides, if it is asked.
                if rejected.status in (Status.COMPILE_ERROR, Status.TIMEOUT):
                    raise
                if submission.depth == "compile":
                    if self._target and rejected.status is Status.RUNTIME_ERROR:
                        rejected.feedback += "\nIt was imported without the GPU. If it needs that, use `test`."
                    raise
            except (Interrupted, Disturbed):  # the device meets it too, if it is the submission's doing
                pass
            finally:
                runner.close()
                submission.seconds["import"] += time.monotonic() - started
        return None

    def _dry_run(self, runner: RunnerProcess, submission: Submission) -> None:
        runner.send(DryRun(DRY_RUN_SECONDS))
        runner.expect(DRY_RUN_SECONDS + PACKING_SECONDS, self._settings.build_timeout)
        try:
            runner.reply()
        except Rejected as rejected:
            if rejected.status is Status.COMPILE_ERROR:
                raise
            if rejected.status is Status.TIMEOUT and runner.compiling:
                raise Rejected(
                    Status.TIMEOUT, f"The build took more than {self._settings.build_timeout:g} s."
                ) from None
            submission.stopped_at = rejected.feedback
        submission.compiled = runner.compiled()
