"""Finds the files that ship with the package, and opens the paths that users supply."""

import codecs
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from kernelbench_env.errors import HostError, InputError

Model = TypeVar("Model", bound=BaseModel)

MAX_FILE_BYTES = 1 << 30

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def data_folder(name: Literal["prompts", "configs"]) -> Path:
    """A folder that is at the top of a checkout, and inside the package in a wheel."""
    package = Path(__file__).resolve().parent
    for folder in (package / name, package.parent / name):
        if folder.is_dir():
            return folder
    raise HostError(f"The {name} folder is missing from the installation at {package}. Reinstall kernelbench-env.")


def read_text(path: str | Path) -> str:
    """A file's text with Unix line ends, from UTF-8, or from UTF-16 or UTF-32 with a byte order mark."""
    data = _read_bytes(path)
    encoding = next((name for mark, name in _ENCODING_BY_MARK.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        expected = encoding.removesuffix("-sig").upper()
        line = error.object[: error.start].decode(error.encoding, errors="replace").count("\n") + 1
        raise InputError(f"Cannot read {path}: line {line} is not {expected} text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"Cannot read {path}: it holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_lines(path: Path, model: type[Model]) -> Iterator[Model]:
    """One record for each line that is not blank."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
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


def _read_bytes(path: str | Path) -> bytes:
    data = bytearray()
    try:
        with Path(path).expanduser().open("rb") as file:
            # In pieces, since a pipe has no size to check beforehand.
            while piece := file.read(1 << 20):
                data += piece
                if len(data) > MAX_FILE_BYTES:
                    raise InputError(f"Cannot read {path}: it is larger than {MAX_FILE_BYTES:,} bytes.")
    except IsADirectoryError:
        raise InputError(f"Cannot read {path}: it is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {(error.strerror or str(error)).lower()}.") from None
    except (ValueError, RuntimeError) as error:  # a NUL in the path, or an unknown ~user
        raise InputError(f"Cannot read {str(path)!r}: {error}") from None
    return bytes(data)
