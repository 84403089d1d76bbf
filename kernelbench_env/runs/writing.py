"""Writing files so that a reader never sees half of one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from kernelbench_env.errors import HostError


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Makes the file's folder, and turns the system's errors into a HostError that ends with `advice`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise HostError(f"Cannot write {path}: {error.strerror}{advice and '. '}{advice}") from error


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A draft that takes the file's place if the block ends well."""
    draft = path.parent / f".{path.name}.tmp"
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            yield file
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
