"""The mounts layer: a new root that holds only what the policy grants, read-only but for the folder."""

import contextlib
import errno
import os
import re
import struct

from . import linux
from .host_paths import within
from .linux import call
from .policy import View

_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_DETACH = 2
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000

_STAGES = ("/mnt", "/media", "/srv", "/run", "/var", "/home", "/dev/shm", "/tmp")
# Writable by uid 0 even without capabilities, which matters when the uid cannot be dropped.
_HOST_SETTINGS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi")
_STANDARD_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


def enter(view: View, shared_memory_bytes: int) -> None:
    """Switch to the new root, or raise OSError and leave the process seeing what it saw before."""
    stage = _choose_stage(view)
    linux.unshare(linux.MOUNT)
    _mount(None, "/", _RECURSIVE | _PRIVATE)
    with contextlib.suppress(OSError):
        linux.unshare(linux.IPC)
    _mount("tmpfs", stage, _NOSUID, "tmpfs", "mode=755")
    umask = os.umask(0o022)
    try:
        _populate(stage, view, shared_memory_bytes)
        _switch_root(stage)
    except OSError:
        call("umount2", stage, _DETACH)
        raise
    finally:
        os.umask(umask)


def _choose_stage(view: View) -> str:
    """An existing folder to build the root over, so that nothing is created on the host or hidden from us."""
    sources = (view.folder, *view.readable)
    for stage in _STAGES:
        overlaps = within(stage, sources) or any(within(source, [stage]) for source in sources)
        if not overlaps and os.path.isdir(stage) and os.path.realpath(stage) == stage:
            return stage
    raise OSError(errno.ENOENT, "no folder to build the new root over")


def _populate(root: str, view: View, shared_memory_bytes: int) -> None:
    # First, so that it covers neither a folder nor readable paths that live under /dev/shm.
    os.makedirs(root + "/dev/shm")
    _mount("tmpfs", root + "/dev/shm", _NOSUID | _NODEV, "tmpfs", f"mode=1777,size={shared_memory_bytes}")
    for link, target in (_STANDARD_LINKS | view.links).items():
        if not within(link, view.readable):
            os.makedirs(os.path.dirname(root + link), exist_ok=True)
            os.symlink(target, root + link)
    _bind("/proc", root)
    for path in (*view.readable, *filter(os.path.exists, ("/sys", *_HOST_SETTINGS))):
        _bind(path, root)
        _make_read_only(root + path)
    for path in (*view.devices, view.folder):
        _bind(path, root)
    _mount(None, root, _REMOUNT | _BIND | _RDONLY | _NOSUID)


def _bind(path: str, root: str) -> None:
    target = root + path
    if os.path.isdir(path):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT | os.O_WRONLY, 0o644))
    # Recursive, because container runtimes mount the driver's libraries one by one inside /usr.
    _mount(path, target, _BIND | _RECURSIVE)


def _make_read_only(target: str) -> None:
    try:
        attributes = struct.pack("4Q", _RDONLY | _NOSUID, 0, 0, 0)
        call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))
    except OSError:
        # gVisor and kernels before 5.12 change one mount at a time.
        _remount_read_only(target)
        for point in _mount_points():
            if point.startswith(target + "/") and os.path.exists(point):
                _remount_read_only(point)


def _remount_read_only(point: str) -> None:
    # A user namespace may not clear the flags that a mount came with.
    kept = os.statvfs(point).f_flag & (_NODEV | _NOEXEC)
    _mount(None, point, _REMOUNT | _BIND | _RDONLY | _NOSUID | kept)


def _mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split()[4] for line in table]
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), point)) for point in escaped]


def _switch_root(root: str) -> None:
    os.chdir(root)
    try:
        call("pivot_root", ".", ".")
    except (OSError, AttributeError):
        # A host that runs from its initial RAM disk cannot pivot, and some C libraries lack the function.
        os.chroot(".")
    else:
        call("umount2", ".", _DETACH)
    os.chdir("/")


def _mount(source: str | None, target: str, flags: int, kind: str | None = None, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)
