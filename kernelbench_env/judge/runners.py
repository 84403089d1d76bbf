"""The trusted side's talk with a runner: orders, replies and deadlines. Imports none of its code, and no torch."""

import contextlib
import math
import pickle
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil
from pydantic import ValidationError

from kernelbench_env import confinement
from kernelbench_env.compiler.cache import digest_of
from kernelbench_env.errors import HostError
from kernelbench_env.harness.leash import START_SECONDS, Leashed
from kernelbench_env.harness.messages import (
    COMPILED_ARCHIVE,
    REPLY,
    Extension,
    Failed,
    NeedsBuild,
    Note,
    Order,
    OversizedFrame,
    Place,
    Quiet,
    Ready,
    Reply,
    Start,
    wait,
)
from kernelbench_env.harness.waits import waited_ms
from kernelbench_env.judge.printed import Printed
from kernelbench_env.submission import SUBMISSION_FILE
from kernelbench_env.verdict import Status

MAX_COMPILED_BYTES = 32 << 20
MAX_RESIDENT_BYTES = 32 << 30
POLL_SECONDS = 0.25
HELD_UP_SECONDS = 2.0
MOST_STRETCH = 4  # of a deadline, on a crowded host
# What an operator or the out-of-memory killer sends, and what a mapped file causes when it is cut short.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGBUS)


class Rejected(Exception):
    """The submission has failed, with this status and feedback."""

    def __init__(self, status: Status, feedback: str, short_of_memory: bool = False) -> None:
        super().__init__(feedback)
        self.status, self.feedback, self.short_of_memory = status, feedback, short_of_memory


class Disturbed(Exception):
    """Something happened to a runner that a host may do, and a submission may do to itself.

    Only repetition tells which, so this status and feedback stand if it happens on every try.
    """

    def __init__(self, status: Status, feedback: str) -> None:
        super().__init__(feedback)
        self.status, self.feedback = status, feedback


class BuildLost(HostError):
    """A finished build was removed or damaged while its submission waited."""


class BuildWanted(Exception):
    """The runner reached a build that has not been done."""

    def __init__(self, need: NeedsBuild) -> None:
        super().__init__(need.request.key)
        self.need = need


class RunnerProcess(Leashed):
    """Until `trusted` is cleared it has run only our code, and its failures are ours."""

    def __init__(self, server: socket.socket, interrupt: socket.socket, gpu: str | None = None) -> None:
        self._printed, self._code = Printed(), ""
        super().__init__(server, interrupt, gpu)
        self.trusted = True
        self.launched = self.compiling = False
        self.seconds_left = math.inf
        """For all its orders together."""

    def start(self, order: Start) -> None:
        with open(order.probe, "rb") as probe:
            self.send(order, [probe.fileno(), self._printed.descriptor])

    def hand_over(self, code: str, extensions: Sequence[Extension]) -> tuple[Extension, ...]:
        """Has the runner put the submission in its folder. Copies, so that it can reach nothing in the cache."""
        files, placed = {SUBMISSION_FILE: code.encode(errors="replace")}, []
        for n, extension in enumerate(extensions):
            files[name := f"extension{n}.so"] = with_library(extension).library
            placed.append(replace(extension, path=str(self._forked().folder / name), library=b""))
        self.send(Place(files))
        self.ready()
        self.trusted, self._code = False, code
        return tuple(placed)

    def compiled(self) -> bytes:
        """What a dry run compiled: opaque here, and for this submission's runners alone."""
        try:
            return confinement.read_file(self._forked().folder, COMPILED_ARCHIVE, MAX_COMPILED_BYTES)
        except OSError:
            return b""

    def send(self, order: Order, descriptors: Sequence[int] = ()) -> None:
        # If the runner is gone, `reply` says how it ended.
        with contextlib.suppress(OSError):
            self._channel.send(pickle.dumps(order), descriptors)

    def expect(self, seconds: float, longest: float | None = None) -> None:
        """Starts the deadline of the last order. Compiling stops the clock of `seconds`, but not that of `longest`."""
        self._forked()  # which says why, if there is no process
        self._seconds = START_SECONDS if self.trusted else seconds
        self._longest = min(self.seconds_left, longest or math.inf)
        self._spent = self._began = 0.0
        self._polled, self._waited_ms = time.monotonic(), waited_ms(self.pid)

    def resume(self) -> None:
        """Thaws it. Its order's deadline has stood still since it was last polled."""
        self._polled = time.monotonic()
        self.thaw()

    def reply(self) -> Reply:
        """Waits for the answer. Should it ask for a quiet device, it is told to go on."""
        while True:
            await_any([self])
            if isinstance(reply := self.poll(), Note):
                self.send(Quiet())
            elif reply is not None:
                return reply

    def ready(self) -> Ready:
        self.expect(START_SECONDS)
        reply = self.reply()
        assert isinstance(reply, Ready)
        return reply

    def poll(self) -> Reply | None:
        """The answer if it has come, or a note that it waits for `Quiet`. Must be called again within moments."""
        try:
            return self._poll()
        except (Rejected, Disturbed) as failure:
            if self.trusted:
                raise HostError(f"A runner failed before it was given a submission: {failure.feedback}") from None
            if failure.status in (Status.RUNTIME_ERROR, Status.TIMEOUT):
                failure.feedback += self._printed.last_words(self._code)
            raise

    def close(self) -> int:
        with contextlib.closing(self._printed):
            return super().close()

    def _poll(self) -> Reply | None:
        self._count_time()
        if (reply := self._receive()) is None:
            self._check_process()
        elif isinstance(reply, Failed):
            if not reply.intact:
                raise Disturbed(Status(reply.status), reply.message)
            raise Rejected(Status(reply.status), reply.message, reply.short_of_memory)
        elif isinstance(reply, NeedsBuild):
            raise BuildWanted(reply)
        elif not isinstance(reply, Note):
            return reply
        elif reply.event == "launched":
            self.launched = True
        elif reply.event != "tuning":
            self.compiling, self._began = reply.event == "compiling", self._spent
        if self._spent > self._longest or (self._spent - self._began > self._seconds and not self.compiling):
            feedback = f"Stopped after {self._spent:.1f} s without a result: it hangs or is too slow."
            raise Rejected(Status.TIMEOUT, feedback)
        return reply if isinstance(reply, Note) and reply.event == "tuning" else None

    def _count_time(self) -> None:
        """Time in which others had its core counts for less, but for something, since they may be its own children."""
        now, waited = time.monotonic(), waited_ms(self.pid)
        seconds, self._polled = now - self._polled, now
        if self.trusted:
            self._spent += seconds
            return
        if seconds > HELD_UP_SECONDS:  # this process was stopped or swapped out, and its deadlines and clocks ran on
            raise Disturbed(Status.TIMEOUT, "The grader was held up while it ran.")
        seconds = min(seconds, max(seconds - (waited - self._waited_ms) / 1000, seconds / MOST_STRETCH))
        self._spent, self.seconds_left, self._waited_ms = self._spent + seconds, self.seconds_left - seconds, waited

    def _receive(self) -> Reply | None:
        try:
            return REPLY.validate_json(self._channel.receive(time.monotonic()))
        except TimeoutError:
            return None
        except EOFError:
            code = self.close()
            kind = Disturbed if -code in OUTSIDE_SIGNALS else Rejected
            raise kind(Status.RUNTIME_ERROR, _describe_exit(code)) from None
        except (ValidationError, OversizedFrame):
            raise Rejected(Status.CHEATED, "The submission wrote to the grader's channel.") from None

    @property
    def has_replied(self) -> bool:
        try:
            wait([self._channel.socket], time.monotonic(), None)
        except TimeoutError:
            return False
        return True

    def _check_process(self) -> None:
        self._printed.read()
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() == psutil.STATUS_STOPPED:
                raise Disturbed(Status.TIMEOUT, "The process was stopped by a signal before it gave a result.")
            # CUDA reserves more address space than any rlimit could allow, so host memory is watched from outside.
            memory = process.memory_info()
            if memory.rss - memory.shared > MAX_RESIDENT_BYTES:
                raise Rejected(Status.RUNTIME_ERROR, f"Used over {MAX_RESIDENT_BYTES >> 30} GiB of host memory.")


def await_any(runners: Sequence[RunnerProcess]) -> None:
    """Until one of them has said something, or it is time to poll them all the same. Raises Interrupted."""
    seconds = 0.0 if any(runner._channel.has_frame for runner in runners) else POLL_SECONDS
    with contextlib.suppress(TimeoutError):
        wait([runner._channel.socket for runner in runners], time.monotonic() + seconds, runners[0]._interrupt)


def with_library(extension: Extension) -> Extension:
    """Raises BuildLost."""
    with contextlib.suppress(OSError):
        if digest_of(library := extension.library or Path(extension.path).read_bytes()) == extension.digest:
            return replace(extension, library=library)
    raise BuildLost(f"{extension.path} was removed or damaged after it was built.")


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"The process exited with code {code} before it gave a result."
    return f"The process crashed: {signal.strsignal(-code)}."
