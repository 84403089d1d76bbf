"""The hold on a process that the fork server has started: the other end of its leash. Imports no torch."""

import contextlib
import json
import shutil
import signal
import socket
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from kernelbench_env.confinement.switches import Switch
from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import MAX_REPLY_BYTES, Channel, wait

START_SECONDS = 300.0
FREEZE_SECONDS, REFREEZE_SECONDS = 5.0, 0.03
# A confined judge cannot signal its runners, so the fork server gives it a switch for each of these.
SWITCHED_SIGNALS = (signal.SIGSTOP, signal.SIGCONT, signal.SIGKILL)


class Forked(NamedTuple):
    pid: int
    folder: Path
    switches: dict[signal.Signals, Switch]


class Leashed:
    """Making one only asks for it. The fork server, which scouts keep busy too, is waited for when first needed."""

    def __init__(self, server: socket.socket, interrupt: socket.socket, gpu: str | None) -> None:
        self._interrupt = interrupt
        self._process: Forked | None = None
        self._exit_code: int | None = None
        ours, theirs = socket.socketpair()
        ours.settimeout(10)  # a runner that stops reading must not block an order for ever
        self._channel = Channel(ours, MAX_REPLY_BYTES)
        self._leash, their_leash = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._leash.settimeout(START_SECONDS)
        request = json.dumps({"gpu": gpu}).encode()
        try:
            with theirs, their_leash:
                socket.send_fds(server, [request], [theirs.fileno(), their_leash.fileno()])
        except OSError as error:
            self.close()
            raise HostError(f"Could not start a runner: {error}") from error

    @property
    def pid(self) -> int:
        return self._forked().pid

    def _forked(self) -> Forked:
        if self._process is not None:
            return self._process
        try:
            wait([self._leash], time.monotonic() + START_SECONDS, self._interrupt)
            answer, ends, _, _ = socket.recv_fds(self._leash, 4096, 2 * len(SWITCHED_SIGNALS))
            started = json.loads(answer or '{"error": "the fork server is gone"}')
            if "error" in started:
                raise OSError(started["error"])
        except OSError as error:
            raise HostError(f"Could not start a runner: {error}") from error
        switches = dict(zip(SWITCHED_SIGNALS, map(Switch, ends[::2], ends[1::2]), strict=False))
        self._process = Forked(started["pid"], Path(started["folder"]), switches)
        return self._process

    def pin(self, core: int) -> None:
        self._ask_server(core=core)

    def freeze(self) -> None:
        """Between calls a runner does not run at all, so it can neither start early nor slow the reference."""
        self._signal(signal.SIGSTOP)

    def wait_until_frozen(self) -> None:
        """A call of the driver's that is under way is finished first."""
        deadline = time.monotonic() + FREEZE_SECONDS
        while not self._stops_within(REFREEZE_SECONDS) and time.monotonic() < deadline:
            # One that is starting a program cannot stop before its child has begun that, and the child is frozen too.
            self.thaw()
            time.sleep(0.001)
            self.freeze()

    def _stops_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.0005)
        return True

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        if switch := self._forked().switches.get(number):
            switch.press()
        else:
            self._ask_server(signal=number)

    def _ask_server(self, **request: int) -> None:
        self._forked()  # the leash's first answer
        # If the server is gone then so is the runner, and `reply` says so.
        with contextlib.suppress(OSError):
            self._leash.send(json.dumps(request).encode())
            self._leash.recv(4096)

    def kill(self) -> None:
        """Returns at once. `close` must follow."""
        with contextlib.suppress(OSError):  # it has been closed, or `close` finds the server gone
            self._leash.shutdown(socket.SHUT_WR)

    def close(self) -> int:
        """Kills the runner, and gives its exit code. If it has been used, waits until its memory is free."""
        if self._process is None:
            self._leash.close()
            self._channel.socket.close()
            return -signal.SIGKILL
        if self._exit_code is None:
            self._leash.settimeout(30)
            with self._leash, self._channel.socket:
                self.kill()
                try:
                    self._exit_code = int(json.loads(self._leash.recv(4096))["exit_code"])
                except (OSError, ValueError, KeyError) as error:
                    self._signal(signal.SIGKILL)
                    self._exit_code = -signal.SIGKILL
                    shutil.rmtree(self._process.folder, ignore_errors=True)
                    raise HostError("The fork server did not confirm a runner's end.") from error
                finally:
                    while self._process.switches:
                        self._process.switches.popitem()[1].close()
        return self._exit_code
