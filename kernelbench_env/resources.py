"""Finds the files that ship with the package, and reads the text files that users supply."""

import codecs
from pathlib import Path
from typing import Literal

from kernelbench_env.errors import HostError, InputError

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
        raise InputError(f"Cannot read {path}: it is not {expected} text (at byte {error.start}).") from None
    if "\0" in text:
        raise InputError(f"Cannot read {path}: it holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
