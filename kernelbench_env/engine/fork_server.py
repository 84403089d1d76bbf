"""The warm server that runners are forked from. It has imported torch and the languages, and never touches CUDA.

Each request brings a leash, a socket whose other end the requester holds. When that end closes, for whatever reason,
the runner is killed with all its children and its folder is removed. The server ends when its last client is gone.

A judge is confined, and has no power over its runners. It gets switches for their signals, and asks over the leash
for anything else, or for those too on a host where switches do not work.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import logging
import os
import selectors
import shutil
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from kernelbench_env import confinement
from kernelbench_env.confinement.switches import Switch, switches_work
from kernelbench_env.harness.leash import SWITCHED_SIGNALS
from kernelbench_env.languages import BUNDLED, KernelLanguage, language_named
from kernelbench_env.runner import runner

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
MAX_CORES = 1 << 16
_prctl = ctypes.CDLL(None).prctl


@dataclass
class Child:
    pid: int
    leash: socket.socket
    folder: contextlib.ExitStack
    exit_code: int = 0

    def obeyed(self) -> bool:
        """Does what the leash asks. False once it is closed, or asks for anything else."""
        try:
            match json.loads(self.leash.recv(4096)):
                case {"signal": int(number)} if number in SWITCHED_SIGNALS:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self.pid, number)
                case {"core": int(core)} if 0 <= core < MAX_CORES:
                    self._pin(core)
                case _:
                    return False
            self.leash.send(b"{}")
        except (OSError, ValueError):
            return False
        return True

    def _pin(self, core: int) -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, {core})
            # A runner that took the core on waking would have to give it back in the middle of its timed call.
            os.sched_setscheduler(self.pid, os.SCHED_BATCH, os.sched_param(0))

    def unpin(self) -> None:
        """So that its end does not hold up the judge's next runner."""
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, os.sched_getaffinity(0))

    def reaped(self) -> bool:
        """Kills the process group, and says whether all of it is gone."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        try:
            while (ended := os.waitpid(-self.pid, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.exit_code = os.waitstatus_to_exitcode(ended[1])
            return False
        except ChildProcessError:
            self.folder.close()
        with self.leash, contextlib.suppress(OSError):
            self.leash.send(json.dumps({"exit_code": self.exit_code}).encode())
        return True


@dataclass(frozen=True)
class Offer:
    """What every runner of this server gets."""

    languages: list[KernelLanguage]
    readable: tuple[Path, ...]
    signals: tuple[int, ...]  # those that come with a switch


def serve(control_fd: int, chosen: KernelLanguage, readable: tuple[Path, ...], home: Path) -> None:
    logging.disable(logging.WARNING)  # this import warns that it sees no GPU
    importlib.import_module("torch.utils.cpp_extension")
    # A prompt asks for one language, but an answer in any that this device runs is graded.
    usual = {name: each for name, each in BUNDLED.items() if each.device == chosen.device and not each.extra}
    languages = list((usual | {chosen.name: chosen}).values())
    for language in languages:
        language.warm_up()
    offer = Offer(languages, readable, SWITCHED_SIGNALS if switches_work() else ())
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.freeze()
    control = socket.socket(fileno=control_fd)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    dying: list[Child] = []
    while selector.get_map() or dying:
        for key, _ in selector.select(0.003 if dying else None):
            if key.data is None:
                request, descriptors, _, _ = socket.recv_fds(control, 4096, 2)
                if request:
                    if child := _fork(json.loads(request), offer, *descriptors):
                        selector.register(child.leash, selectors.EVENT_READ, child)
                    continue
            elif key.data.obeyed():
                continue
            else:
                key.data.unpin()
                dying.append(key.data)
            selector.unregister(key.fileobj)
        dying = [child for child in dying if not child.reaped()]
    shutil.rmtree(home, ignore_errors=True)  # its owner may have been killed
    os._exit(0)


def _fork(request: dict[str, Any], offer: Offer, channel_fd: int, leash_fd: int) -> Child | None:
    leash, stack = socket.socket(fileno=leash_fd), contextlib.ExitStack()
    try:
        folder = stack.enter_context(confinement.private_folder())
        pid = os.fork()
    except OSError as error:
        with leash, stack, contextlib.suppress(OSError):
            leash.send(json.dumps({"error": str(error)}).encode())
        os.close(channel_fd)
        return None
    if pid == 0:
        _become_runner(request, offer, folder, channel_fd)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    os.close(channel_fd)
    switches = []
    with contextlib.suppress(OSError):  # the leash serves for those that are missing
        for number in offer.signals:
            switches.append(Switch.to(pid, number))
    with contextlib.suppress(OSError):
        started = json.dumps({"pid": pid, "folder": str(folder)}).encode()
        socket.send_fds(leash, [started], [end for switch in switches for end in switch])
    for switch in switches:
        switch.close()
    return Child(pid, leash, stack)


def _become_runner(request: dict[str, Any], offer: Offer, folder: Path, channel_fd: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a KeyboardInterrupt would read as the submission's exception
        os.closerange(3, channel_fd)
        os.closerange(channel_fd + 1, 1 << 16)
        policy = confinement.Policy(folder, offer.readable, gpu=request["gpu"] is not None)
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        os.environ.update(confinement.environment(policy), CUDA_VISIBLE_DEVICES=request["gpu"] or "")
        runner.run(socket.socket(fileno=channel_fd), policy, offer.languages)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    serve(int(sys.argv[1]), language_named(sys.argv[2]), tuple(map(Path, sys.argv[3:-1])), Path(sys.argv[-1]))
