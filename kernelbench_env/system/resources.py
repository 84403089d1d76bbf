"""Files: finding those that ship with the package, reading those that users supply, and writing whole ones."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TextIO, TypeVar

from pydantic import BaseModel, ValidationError

from kernelbench_env.errors import HostError, InputError

Model = TypeVar("Model", bound=BaseModel)

MAX_FILE_BYTES = 1 << 30


def data_folder(name: Literal["prompts", "configs"]) -> Path:
    """A folder that is at the top of a checkout, and inside the package in a wheel."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / name, package.parent / name):
        if folder.is_dir():
            return folder
    raise HostError(f"The {name} folder is missing from the installation at {package}. Reinstall kernelbench-env.")


def read_text(path: str | Path) -> str:
    """A file's text with Unix line ends, from UTF-8, UTF-16 or UTF-32."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if "\0" in text:
            raise ValueError("it holds NUL bytes, so it is not text")
        return text
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        reason = f"line {line} is not {error.encoding[:6].upper()} text. Save it as UTF-8"
    except OSError as error:
        reason = "it is a folder, not a file" if isinstance(error, IsADirectoryError) else str(error.strerror).lower()
    except (ValueError, RuntimeError) as error:  # those above, a NUL in the path, or an unknown ~user
        reason = str(error).rstrip(".")
    raise InputError(f"Cannot read {path}: {reason}.")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank. Only a newline ends one, since a JSON string may hold Unicode's other line breaks."""
    return ((number, line) for number, line in enumerate(read_text(path).split("\n"), start=1) if line.strip())


def read_json_lines(path: Path, model: type[Model]) -> Iterator[Model]:
    """One record for each line that is not blank."""
    for number, line in numbered_lines(path):
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place}: not valid JSON ({reason}). Expected one object a line.") from None
        yield checked_record(record, model, place)


def checked_record(record: object, model: type[Model], place: str) -> Model:
    try:
        return model.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{first['loc'][0]}: {first['msg'].lower()}" if first["loc"] else "not an object"
        required = ", ".join(name for name, field in model.model_fields.items() if field.is_required())
        raise InputError(f"{place}: {reason}. Expected an object with {required}.") from None


def require_writable(key: str, path: Path, *, folder: bool = True) -> None:
    """Creates nothing, so that it can come before a slow start that may still fail."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    needs_folder = folder or nearest != path
    if os.path.isdir(nearest) != needs_folder:
        raise HostError(f"Cannot write {path} ({key}): {nearest} is {'not ' if needs_folder else ''}a folder.")
    if not os.access(nearest, os.W_OK | (os.X_OK if needs_folder else 0)):
        raise HostError(f"Cannot write {path} ({key}): {nearest} is not writable.")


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
    draft = path.parent / f".{path.name}.{os.getpid()}.tmp"
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            yield file
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
