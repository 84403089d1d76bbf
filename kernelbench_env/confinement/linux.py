"""Calls into Linux that the standard library does not wrap."""

import ctypes
import os
import re

_libc = ctypes.CDLL(None, use_errno=True)

MOUNT, IPC, USER, NETWORK = 0x00020000, 0x08000000, 0x10000000, 0x40000000  # kinds of namespace

Argument = int | str | bytes | None | ctypes.Array


def call(function: str, *arguments: Argument) -> int:
    """Call a C library function, and raise OSError if it fails."""
    result = getattr(_libc, function)(*map(_convert, arguments))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}{arguments}: {os.strerror(code)}")
    return result


def prctl(option: int, *arguments: Argument) -> int:
    # Several options insist that their unused arguments are zero.
    return call("prctl", option, *arguments, *[0] * (4 - len(arguments)))


def write_setting(path: str, value: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(value.encode())


def unshare(kinds: int) -> None:
    """There is no namespace for PIDs: entering one takes a fork, and CUDA failed to start in one."""
    call("unshare", kinds)


def enter_user_namespace() -> None:
    """Gain the right to make the other namespaces, keeping the same uid and gid."""
    uid, gid = os.geteuid(), os.getegid()
    unshare(USER)
    # gVisor has no setgroups file, and does not need one.
    if os.path.exists("/proc/self/setgroups"):
        write_setting("/proc/self/setgroups", "deny")
    write_setting("/proc/self/uid_map", f"{uid} {uid} 1")
    write_setting("/proc/self/gid_map", f"{gid} {gid} 1")


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _convert(argument: Argument) -> object:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument) if isinstance(argument, str) else argument
