"""Finding the processes that a test has started."""

import contextlib
from collections.abc import Callable

import psutil


def descendants(matches: Callable[[psutil.Process], bool], under: psutil.Process | None = None) -> list[psutil.Process]:
    """By default of this process. One that ends while it is looked at is left out."""
    found = []
    for process in (under or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if matches(process):
                found.append(process)
    return found


def named(name: str, under: psutil.Process | None = None) -> list[psutil.Process]:
    return descendants(lambda process: process.name() == name and process.status() != psutil.STATUS_ZOMBIE, under)


def alive(pid: int) -> bool:
    """A zombie is not: only an init process, which a container may lack, reaps an orphan."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
