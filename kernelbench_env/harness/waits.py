"""How long a thread has waited for a core that others held. That is the host's time, and not a model's."""

import contextlib
import os
import time
from pathlib import Path

import psutil

_PROCESS_CLOCK, _THREAD_CLOCK = 2, 6


def waited_ms(process: int | str = "thread-self") -> float:
    """So far, by this thread or a process's first. Always 0 on a kernel that does not count it, such as gVisor."""
    try:
        with open(f"/proc/{process}/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e6
    except OSError:
        return 0.0


def worked_ms(process: int, thread: bool = False) -> float:
    """The CPU time of any process, or of one thread of this one. 0 once it has ended."""
    try:
        return time.clock_gettime(~process << 3 | (_THREAD_CLOCK if thread else _PROCESS_CLOCK)) * 1000
    except OSError:
        return 0.0


def has_company(process: int) -> bool:
    """Whether the group that it leads has another member."""
    for other in psutil.pids():
        with contextlib.suppress(OSError):
            if other != process and os.getpgid(other) == process:
                return True
    return False


def reaped_work(process: int) -> bytes:
    """Changes whenever it has waited for a child's end: the page faults of such children."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[8]
    except OSError:
        return b""


def own_ms() -> float:
    """A clock that stands still while this thread waits for its core."""
    while True:
        before, now = waited_ms(), time.perf_counter()
        if waited_ms() == before:
            return now * 1000 - before
