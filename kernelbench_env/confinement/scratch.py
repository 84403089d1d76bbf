"""The private folder, from the trusted side. Whatever is in it may have been planted by the confined process."""

import contextlib
import errno
import os
import stat
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_REMOVAL_ATTEMPTS = 5


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A fresh folder, removed on exit. Kill the processes that use it first."""
    folder = Path(tempfile.mkdtemp(prefix="kernelbench-env-")).resolve()
    try:
        _override_umask(folder)
        yield folder
    finally:
        _remove(folder)


def write_file(folder: Path, name: str, data: bytes) -> Path:
    """Put a file directly in the folder, replacing a planted link instead of writing through it."""
    descriptor, temporary = tempfile.mkstemp(dir=folder)
    with open(descriptor, "wb") as file:
        file.write(data)
        os.fchmod(descriptor, 0o755)
    os.replace(temporary, folder / name)
    return folder / name


def read_file(folder: Path, name: str, max_bytes: int) -> bytes:
    """Read a result. Raises OSError for a link anywhere in `name`, a pipe or device, or more than `max_bytes`."""
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise OSError(errno.EINVAL, "not inside the folder", name)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        for part in Path(name).parts:
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", name)
        if status.st_size > max_bytes:
            raise OSError(errno.EFBIG, f"larger than {max_bytes} bytes", name)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)


def _override_umask(folder: Path) -> None:
    """Set a default ACL, so that files added later can be read by a dropped uid even if our umask is 077."""
    owner, group, other = 0x01, 0x04, 0x20
    entries = [struct.pack("<HHi", tag, rights, -1) for tag, rights in ((owner, 7), (group, 5), (other, 5))]
    if hasattr(os, "setxattr"):
        with contextlib.suppress(OSError):
            os.setxattr(folder, "system.posix_acl_default", struct.pack("<I", 2) + b"".join(entries))


def _remove(folder: Path) -> None:
    # A process that was just killed can still finish creating a file.
    for attempts_left in reversed(range(_REMOVAL_ATTEMPTS)):
        try:
            if folder.is_symlink() or not folder.is_dir():
                folder.unlink(missing_ok=True)
            else:
                _empty(folder)
                folder.rmdir()
            return
        except OSError:
            if not attempts_left:
                raise


def _empty(folder: Path) -> None:
    """Lift each subfolder to the top before emptying it, so depth costs no stack, descriptors or path length."""
    folder.chmod(0o700)
    top = os.open(folder, _OPEN_FOLDER)
    try:
        pending = _unlink_or_lift(top, top)
        while pending:
            name = pending.pop()
            inner = os.open(name, _OPEN_FOLDER, dir_fd=top)
            try:
                pending += _unlink_or_lift(inner, top)
            finally:
                os.close(inner)
            os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)


def _unlink_or_lift(source: int, top: int) -> list[str]:
    lifted = []
    for name in os.listdir(source):
        mode = os.lstat(name, dir_fd=source).st_mode
        if not stat.S_ISDIR(mode):
            os.unlink(name, dir_fd=source)
            continue
        if mode & 0o700 != 0o700 and os.geteuid() != 0:
            os.chmod(name, 0o700, dir_fd=source)
        lifted.append(os.urandom(12).hex())
        os.rename(name, lifted[-1], src_dir_fd=source, dst_dir_fd=top)
    return lifted
