"""Whether this host is too short of disk or memory for a failure to be held against a submission."""

import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path

import psutil

from kernelbench_env.compiler.workshop import MIN_FREE_BYTES

LEAST_MEMORY_BYTES = 2 << 30
LOOKS, LOOK_SECONDS = 10, 0.3
_CGROUP = Path("/sys/fs/cgroup")


async def shortage(killed: bool = False) -> str | None:
    """One that outlasts the runner's end, and so is not of its making. Memory matters only if it was `killed`."""
    for _ in range(LOOKS):
        if shutil.disk_usage(tempfile.gettempdir()).free < MIN_FREE_BYTES:
            found = f"The disk that holds {tempfile.gettempdir()} is full."
        elif killed and available_bytes() < LEAST_MEMORY_BYTES:
            found = "The host is out of memory, and its runners are being killed."
        else:
            return None
        await asyncio.sleep(LOOK_SECONDS)
    return found


def memory_bytes() -> int:
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # outside a container, or in one without a limit
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def available_bytes() -> int:
    available: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, KeyError):
        counts = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        return min(available, memory_bytes() - int(counts["anon"]) - int(counts["shmem"]))
    return available
