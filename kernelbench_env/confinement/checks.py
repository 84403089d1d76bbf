"""Whether a layer that was just applied does anything. gVisor, for one, accepts limits that it does not enforce.

Each check raises OSError if its layer is not working, and is harmless either way.
"""

import contextlib
import errno
import mmap
import os
import resource
import socket
import stat
from collections.abc import Callable, Iterator

from . import limits, linux, privileges
from .policy import Policy

_MAP_NORESERVE = 0x4000  # so that only the cap can refuse the mapping, and not a lack of memory


@contextlib.contextmanager
def seen_to_work(layer: str, policy: Policy) -> Iterator[None]:
    """Goes around the step that applies the layer."""
    if layer == "network":
        # An abstract socket belongs to a network namespace, and needs no interface to be up.
        with socket.socket(socket.AF_UNIX) as outside:
            outside.bind("")
            outside.listen()
            yield
            with socket.socket(socket.AF_UNIX) as inside:
                _refused(lambda: inside.connect(outside.getsockname()))
    elif layer == "mounts":
        old_root = os.stat("/")
        yield
        _require(not os.path.samestat(old_root, os.stat("/")) and bool(os.statvfs("/").f_flag & os.ST_RDONLY))
    else:
        yield
        _AFTERWARDS[layer](policy)


def _limits(policy: Policy) -> None:
    if policy.memory_bytes is not None:
        cap = resource.getrlimit(limits.memory_limit(policy)[0])[0]
        _require(cap != resource.RLIM_INFINITY)
        _refused(lambda: mmap.mmap(-1, cap + mmap.PAGESIZE, mmap.MAP_PRIVATE | _MAP_NORESERVE).close())


def _landlock(policy: Policy) -> None:
    """Landlock refuses a device file with EACCES, before the lack of a capability would with EPERM."""
    path = policy.folder / f"device-{os.urandom(8).hex()}"
    try:
        os.mknod(path, stat.S_IFCHR, os.makedev(1, 3))
    except OSError as error:
        _require(error.errno == errno.EACCES)
    else:
        os.unlink(path)
        _require(False)


_AFTERWARDS: dict[str, Callable[[Policy], None]] = {
    "limits": _limits,
    "uid": lambda _: _require(0 not in (*os.getresuid(), *os.getresgid())),
    "capabilities": lambda _: _require(not privileges.has_capabilities()),
    "landlock": _landlock,
    "seccomp": lambda _: _refused(lambda: linux.unshare(0)),  # asks for nothing, so only a filter refuses it
}


def _refused(action: Callable[[], object]) -> None:
    try:
        action()
    except OSError:
        return
    _require(False)


def _require(works: bool) -> None:
    if not works:
        raise OSError(errno.ENOTSUP, "the layer has no effect on this host")
