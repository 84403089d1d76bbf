"""The uid and capabilities layers."""

import binascii
import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from .linux import call, prctl
from .policy import View

_SET_PDEATHSIG, _GET_PDEATHSIG, _SET_DUMPABLE, _SET_NO_NEW_PRIVS = 1, 2, 4, 38
_CAPABILITY_VERSION = 0x20080522
_CAP_KILL, _CAP_SETGID, _CAP_SETUID, _CAP_SYS_ADMIN = 5, 6, 7, 21

# Above the ranges given to users and containers, and below 2**31, which some programs read as negative.
_PRIVATE_UIDS = range(0x70000000, 0x7FFE0000)
# For containers that map only 65536 ids. Two folders can land on the same one.
_CROWDED_UIDS = range(40000, 60000)


def can_make_namespaces() -> bool:
    return _has(_CAP_SYS_ADMIN)


def drop_uid(view: View, own_root: bool) -> None:
    """Give the folder to a uid of its own, and become it. Commands that share a folder share the uid."""
    # Without CAP_KILL the parent, which has our capabilities, could not stop a process of another uid.
    if os.geteuid() != 0 or not all(map(_has, (_CAP_KILL, _CAP_SETGID, _CAP_SETUID))):
        raise OSError(errno.EPERM, "not root")
    _check_access(view, own_root)
    os.setgroups([])
    digest = binascii.crc32(os.fsencode(view.folder))
    try:
        _become(_PRIVATE_UIDS[digest % len(_PRIVATE_UIDS)], view.folder)
    except OSError:
        _become(_CROWDED_UIDS[digest % len(_CROWDED_UIDS)], view.folder)


def reclaim_folder(folder: str) -> None:
    """Root without capabilities cannot enter a folder that an earlier command gave to a dropped uid."""
    owner = os.stat(folder).st_uid
    if os.geteuid() == 0 and (owner in _PRIVATE_UIDS or owner in _CROWDED_UIDS):
        _give_folder(folder, owner, 0)


def has_private_uid() -> bool:
    return os.getuid() in _PRIVATE_UIDS


def drop_capabilities() -> None:
    forbid_new_privileges()
    call("capset", _capability_header(), bytes(24))


def has_capabilities() -> bool:
    sets = (ctypes.c_uint32 * 6)()
    call("capget", _capability_header(), sets)
    return any(sets)


def hide_from_root_peers() -> None:
    """Where the uid could not be dropped, only its capabilities kept root's memory from other confined processes."""
    if os.geteuid() == 0:
        prctl(_SET_DUMPABLE, 0)


def forbid_new_privileges() -> None:
    prctl(_SET_NO_NEW_PRIVS, 1)


@contextlib.contextmanager
def keeping_parent_death_signal() -> Iterator[None]:
    """The kernel forgets the signal when credentials change, which would let a runner outlive its parent."""
    parent, buffer = os.getppid(), (ctypes.c_int * 1)()
    with contextlib.suppress(OSError):
        prctl(_GET_PDEATHSIG, buffer)
    yield
    if signal := buffer[0]:
        prctl(_SET_PDEATHSIG, signal)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal)


def _capability_header() -> ctypes.Array:
    return ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))


def _has(capability: int) -> bool:
    sets = (ctypes.c_uint32 * 6)()
    with contextlib.suppress(OSError):
        call("capget", _capability_header(), sets)
    return bool(sets[0] >> capability & 1)


def _check_access(view: View, own_root: bool) -> None:
    """Refuse a uid that could not use what the policy grants: an honest kernel would fail under it."""
    needs = {path: stat.S_IROTH for path in view.readable}
    needs |= {path: stat.S_IROTH | stat.S_IWOTH for path in view.devices if not os.path.isdir(path)}
    if not own_root:
        needs |= {str(parent): stat.S_IXOTH for path in (view.folder, *view.readable) for parent in Path(path).parents}
    for path, bits in needs.items():
        if os.stat(path).st_mode & bits != bits:
            raise OSError(errno.EACCES, "closed to other users", path)


def _become(uid: int, folder: str) -> None:
    _give_folder(folder, 0, uid)
    try:
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    except OSError:
        _give_folder(folder, uid, 0)
        raise
    # Changing uid hands /proc/self to root, and the CUDA driver reads and writes there.
    prctl(_SET_DUMPABLE, 1)


def _give_folder(folder: str, old: int, new: int) -> None:
    os.chown(folder, new, new)
    for _, folders, files, descriptor in os.fwalk(folder):
        given = []
        for name in folders + files:
            # Another command may be at work in the folder.
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=descriptor)
                # A hard link shares its owner with a file elsewhere, such as the build cache.
                if status.st_uid == old and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
                    os.chown(name, new, new, dir_fd=descriptor, follow_symlinks=False)
                    given.append(name)
        folders[:] = set(folders).intersection(given)
