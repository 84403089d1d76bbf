"""The Landlock layer: the view again as access rules, which need no namespace, plus TCP and signal scoping."""

import contextlib
import os
import stat
import struct

from .host_paths import PACKAGE
from .linux import call
from .policy import View
from .privileges import forbid_new_privileges, has_private_uid

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_READ = _READ_FILE | _READ_DIR
_WRITE = _WRITE_FILE | _TRUNCATE
_OWN = ~(_MAKE_CHAR | _MAKE_BLOCK | _IOCTL_DEV)

_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}
_TCP_BIND_AND_CONNECT = _ABSTRACT_SOCKETS_AND_SIGNALS = 0b11


def scopes_signals() -> bool:
    return _version() >= 6


def restrict(view: View, own_root: bool) -> None:
    version = _version()
    handled = (1 << _RIGHTS_BY_VERSION.get(version, 16)) - 1
    network = _TCP_BIND_AND_CONNECT if version >= 4 else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if scopes_signals() else 0
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("3Q", handled, network, scopes), 24, 0)
    try:
        for path, rights in _rules(view, own_root):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                _allow(ruleset, path, rights & handled)
        forbid_new_privileges()
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _version() -> int:
    return call("syscall", _CREATE_RULESET, None, 0, _QUERY_VERSION)


def _rules(view: View, own_root: bool) -> list[tuple[str, int]]:
    rules = [(path, _READ | _EXECUTE) for path in view.readable]
    rules += [(path, _READ | _WRITE | _IOCTL_DEV) for path in view.devices]
    rules += [(view.folder, _OWN), ("/proc", _READ), ("/sys", _READ)]
    # Python lists the folder around a package in order to import it.
    rules.append(("/" if own_root else str(PACKAGE.parent), _READ_DIR))
    if own_root or view.gpu:
        rules.append(("/dev/shm", _OWN))
    if view.gpu:
        # The driver names its threads through /proc/self/task/*/comm, and does not start if that is refused.
        rules += [("/dev", _READ_DIR), ("/proc" if has_private_uid() else _pinned("/proc/self/task"), _WRITE)]
    return rules


def _pinned(path: str) -> str:
    """Hold a /proc entry open for good: rules attach to inodes, and /proc makes new ones for entries it evicted."""
    os.open(path, os.O_PATH)
    return path


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FILE_RIGHTS
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
