"""The build cache. Entries appear by rename, so a reader sees a whole one or none, whoever is killed when.

A file that is damaged later, as by a power cut, counts as missing and is made again.
"""

import contextlib
import hashlib
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from kernelbench_env.compiler.diagnostics import Diagnostic
from kernelbench_env.compiler.workshop import BuildJob

# A path that was handed out must outlive its runner's wait for the device.
IN_USE_SECONDS = 600
ABANDONED_SECONDS = 3600
_BLOCK_BYTES = 4096


class Entry(BaseModel):
    """How a build ended: with errors, or else with a library beside this record."""

    errors: tuple[Diagnostic, ...] = ()
    fast: bool = False
    imports: frozenset[str] = frozenset()
    digest: str = ""  # of the library


def digest_of(library: bytes) -> str:
    return hashlib.sha256(library).hexdigest()


class BuildCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._unswept_bytes = max_bytes  # so that the first store sweeps
        self._sweeping = threading.Lock()

    def library(self, key: str) -> Path:
        return self._folder / f"{key}.so"

    def get(self, key: str) -> Entry | None:
        record = self._folder / f"{key}.json"
        try:
            entry = Entry.model_validate_json(record.read_bytes())
            for path in [record] if entry.errors else [record, self.library(key)]:
                os.utime(path)
            return entry if entry.errors or digest_of(self.library(key).read_bytes()) == entry.digest else None
        except (OSError, ValidationError):
            return None

    def put(self, key: str, entry: Entry, library: Path | None) -> Entry:
        """Gives the entry that stands. Another process's is kept: it may be in use, and no two nvcc builds are alike.

        `library` comes from `scratch`. The record goes last, since it is what makes the entry exist.
        """
        with self.scratch() as record, FileLock(self._folder.with_name(f"{self._folder.name}.lock")):
            if (earlier := self.get(key)) and not earlier.errors:
                return earlier
            if library is not None:
                self._unswept_bytes += library.stat().st_size
                _publish(library, self.library(key))
            self._unswept_bytes += record.write_text(entry.model_dump_json(), encoding="utf-8") + _BLOCK_BYTES
            _publish(record, self._folder / f"{key}.json")
        # Listing the folder on every store would make a long run quadratic.
        if self._unswept_bytes > self._max_bytes // 20:
            self._sweep(keep=key)
        return entry

    def forget(self, key: str) -> None:
        (self._folder / f"{key}.json").unlink(missing_ok=True)
        self.library(key).unlink(missing_ok=True)

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        return _scratch(self._folder)

    def _sweep(self, keep: str) -> None:
        with self._sweeping:
            self._unswept_bytes = 0
            sizes: dict[str, int] = {}
            used: dict[str, float] = {}
            for path, status in _listing(self._folder):
                if path.suffix != ".part":
                    sizes[path.stem] = sizes.get(path.stem, 0) + max(status.st_size, _BLOCK_BYTES)
                    used[path.stem] = max(used.get(path.stem, 0), status.st_mtime)
                elif time.time() - status.st_mtime > ABANDONED_SECONDS:
                    path.unlink(missing_ok=True)
            total = sum(sizes.values())
            for key in sorted(sizes.keys() - {keep}, key=used.__getitem__):
                if total <= self._max_bytes * (2 if time.time() - used[key] < IN_USE_SECONDS else 1):
                    break
                self.forget(key)
                total -= sizes[key]


def made_once(job: BuildJob, path: Path, make: Callable[[Path], object]) -> Path:
    """Returns `path`, which `make` fills under another name unless some process has already done so."""
    size = path.with_name(f"{path.name}.size")  # a digest of a precompiled header would take seconds, at every build

    def is_whole() -> bool:
        try:
            return size.read_bytes() == b"%d" % path.stat().st_size
        except FileNotFoundError:
            return False

    if not is_whole():
        with job.holding(path.with_name(f"{path.name}.lock")):
            if not is_whole():
                partial = path.with_name(f"{path.name}.part")  # a fixed name, so a killed maker's is overwritten
                try:
                    partial.unlink(missing_ok=True)
                    make(partial)
                    _publish(partial, path)
                    partial.write_text(str(path.stat().st_size))
                    _publish(partial, size)
                finally:
                    partial.unlink(missing_ok=True)
    return path


def remove_unused(folder: Path, seconds: float, spare: int) -> None:
    """Removes the subfolders that nothing has touched for so long, except for the `spare` latest."""
    for path, status in sorted(_listing(folder), key=lambda found: -found[1].st_mtime)[spare:]:
        if time.time() - status.st_mtime > seconds:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{uuid.uuid4().hex}.part"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _publish(partial: Path, path: Path) -> None:
    partial.chmod(0o444)  # readable whatever the umask, since a runner may have another user id
    partial.replace(path)


def _listing(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # another process may be sweeping too
            yield path, path.stat()
