"""Lets a confined process send one signal to one process group, which it has no right to signal.

Linux signals the owner of a pipe whenever the pipe is written to, and does so with the rights of whoever named that
owner. So the pipe's two ends are a switch that can be handed over, and that acts as promptly as `killpg`.
"""

import fcntl
import os
import signal
from typing import NamedTuple, Self

from .layers import confine
from .policy import Policy
from .scratch import private_folder


class Switch(NamedTuple):
    reader: int
    writer: int

    @classmethod
    def to(cls, group: int, number: int) -> Self:
        switch = cls(*os.pipe())
        try:
            fcntl.fcntl(switch.reader, fcntl.F_SETOWN, -group)
            fcntl.fcntl(switch.reader, fcntl.F_SETSIG, number)
            fcntl.fcntl(switch.reader, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            switch.close()
            raise
        return switch

    def press(self) -> None:
        os.write(self.writer, b"x")
        os.read(self.reader, 1)

    def close(self) -> None:
        """The reader goes first, since it would take the loss of its writer for a press."""
        os.close(self.reader)
        os.close(self.writer)


def switches_work() -> bool:
    """Whether one reaches a confined member of a group, and not only its leader. The caller must lead its group."""
    harmless = signal.SIGURG
    with private_folder() as folder:
        if not (pid := os.fork()):
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, [harmless])
                switch = Switch.to(os.getpgrp(), harmless)
                confine(Policy(folder))
                switch.press()
                os._exit(0 if harmless in signal.sigpending() else 1)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1] == 0
