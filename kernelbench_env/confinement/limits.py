"""The limits layer."""

import contextlib
import resource
from pathlib import Path

from .linux import write_setting
from .policy import Policy


def apply(policy: Policy) -> None:
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, policy.file_bytes)
    _lower(resource.RLIMIT_NOFILE, policy.open_files)
    if policy.memory_bytes is not None:
        kind, counter = memory_limit(policy)
        _lower(kind, _mapped_bytes(counter) + policy.memory_bytes)
    with contextlib.suppress(OSError):
        write_setting("/proc/self/oom_score_adj", "1000")  # first in line for the out-of-memory killer


def memory_limit(policy: Policy) -> tuple[int, str]:
    """Which limit caps memory, and the line of /proc/self/status that it counts."""
    # CUDA reserves far more address space than there is memory. RLIMIT_DATA counts only private writable pages.
    return (resource.RLIMIT_DATA, "VmData") if policy.gpu else (resource.RLIMIT_AS, "VmSize")


def limit_processes(policy: Policy, counted_alone: bool) -> None:
    """The kernel counts every thread of the uid, so a uid shared with the user needs room for the user's too."""
    _lower(resource.RLIMIT_NPROC, policy.processes + (0 if counted_alone else _threads_on_host()))


def _lower(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(kind, (value, value))


def _mapped_bytes(counter: str) -> int:
    for line in Path("/proc/self/status").read_bytes().splitlines():
        if line.startswith(f"{counter}:".encode()):
            return int(line.split()[1]) * 1024
    return 0


def _threads_on_host() -> int:
    # Doubled, so that the judge and other runners can grow without starving this one. gVisor reports zero.
    return 2 * int(Path("/proc/loadavg").read_bytes().split()[3].split(b"/")[1]) or 4096
