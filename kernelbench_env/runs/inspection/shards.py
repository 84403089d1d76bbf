"""Whether `torch.distributed.checkpoint` shards are whole.

Their `.metadata` is a pickle, which torch would run. Here every class or function that it names is replaced by one that
only holds data, so nothing is imported and nothing is called. The shards' own pickles are never parsed.
"""

import io
import pickle
import pickletools
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_ZIP_MARK = b"PK\x03\x04"
_PIECE_BYTES = 1 << 24


class _Item(NamedTuple):
    name: str
    offset: int
    length: int
    plain_tensor: bool


def shard_damage(folder: Path) -> Iterator[str]:
    metadata = folder / ".metadata"
    if not metadata.is_file():
        yield f"{metadata} is missing, so the save did not finish."
        return
    try:
        shards, unstored = _read_metadata(metadata.read_bytes())
    except Exception:  # a damaged pickle can raise anything
        yield f"{metadata} is not readable as a checkpoint's metadata."
        return
    if unstored:
        yield f"{metadata} gives no place for {len(unstored)} of its pieces, first of {unstored[0]}."
    for name, items in sorted(shards.items()):
        if reason := _file_damage(folder, name, items):
            yield f"{folder / name} {reason}"


def archive_damage(file: Path, offset: int, length: int, required: bool) -> str | None:
    """What `torch.save` writes is a zip archive, whose checksums cover every byte of its tensors."""
    with file.open("rb") as data:
        window = _Window(data, offset, length)
        if length and not required and window.read(len(_ZIP_MARK)) != _ZIP_MARK:
            return None
        try:
            with zipfile.ZipFile(window) as archive:
                for member in archive.infolist():
                    if member.CRC:  # torch can be told to write none
                        with archive.open(member) as contents:
                            while contents.read(_PIECE_BYTES):
                                pass
        except Exception as error:  # damaged headers raise far more than BadZipFile
            return f"is cut short or corrupt ({error})."
    return None


def _file_damage(folder: Path, name: str, items: list[_Item]) -> str | None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        return "is outside the checkpoint."
    file = folder / name
    try:
        size, needed = file.stat().st_size, max(item.offset + item.length for item in items)
        if size < needed:
            return f"is cut short: it has {size} of {needed} bytes."
        for item in items:
            if reason := archive_damage(file, item.offset, item.length, required=item.plain_tensor):
                return f"holds {item.name}, which {reason}"
    except FileNotFoundError:
        return "is missing."
    except (OSError, ValueError) as error:
        return f"cannot be read: {error}"
    return None


def _read_metadata(data: bytes) -> tuple[dict[str, list[_Item]], list[str]]:
    """The items in each shard, and the names of the pieces that are declared but in no shard."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(str(argument)) > len(data):
            raise ValueError("the unpickler would size its memo by this index")
    metadata = _InertUnpickler(io.BytesIO(data)).load().state

    def start(offset: Any) -> tuple[int, ...] | None:
        return None if offset is None else tuple(offset.arguments[0])

    shards, stored = defaultdict(list), set()
    for index, info in metadata["storage_data"].items():
        name, corner, place = str(index.state["fqn"]), start(index.state.get("offset")), info.state
        plain = corner is not None and not place.get("transform_descriptors")
        shards[str(place["relative_path"])].append(_Item(name, int(place["offset"]), int(place["length"]), plain))
        stored.add((name, corner))

    unstored: list[str] = []
    for name, declared in metadata["state_dict_metadata"].items():
        chunks = (declared.state or {}).get("chunks")
        corners = [None] if chunks is None else [start(chunk.state["offsets"]) for chunk in chunks]
        unstored += (str(name) for corner in corners if (name, corner) not in stored)
    return shards, unstored


class _Inert:
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    # Planners store subclasses of dict and list, which a pickle fills through these.
    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, values: Any) -> None: ...


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {})  # a new one each time, since a pickle can set a class's attributes


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._end = file, start, start + length
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size is None or size < 0 else min(size, left))
