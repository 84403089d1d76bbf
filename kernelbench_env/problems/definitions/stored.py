"""Tensors from a dataset's safetensors files. A problem can read no files, so they travel at the end of its source."""

import base64
import lzma
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import safetensors

from kernelbench_env.problem import STORED_TENSORS
from kernelbench_env.problems.definitions.schema import Stored
from kernelbench_env.problems.files import NotAProblem

# In base64 that is 4 MiB, which leaves room for an answer in a request to the service.
MOST_PACKED_BYTES = 3 << 20
MOST_FILE_BYTES = 64 << 20  # together

READER = f"""def stored_tensor(key, dtype, shape):
    import base64, lzma

    data = bytearray(lzma.decompress(base64.b64decode({STORED_TENSORS}[key])))
    tensor = torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.zeros(shape, dtype=dtype)
    tensor.as_drawn = True
    return tensor"""

# Each with its name in a file, and its size.
_DTYPES = {"float64": ("F64", 8), "float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}
_DTYPES |= {"float8_e4m3fn": ("F8_E4M3", 1), "float8_e5m2": ("F8_E5M2", 1), "bool": ("BOOL", 1), "uint8": ("U8", 1)}
_DTYPES |= {"int64": ("I64", 8), "int32": ("I32", 4), "int16": ("I16", 2), "int8": ("I8", 1)}
_LEAVES = "a tensor file's path leaves its dataset"

Finder = Callable[[PurePosixPath], Path | None]
"""The file at a relative path of the dataset, if there is one."""


def inside(*roots: Path) -> Finder:
    def find(relative: PurePosixPath) -> Path | None:
        for root in roots:
            if not (file := Path(os.path.realpath(root / relative))).is_relative_to(os.path.realpath(root)):
                raise NotAProblem(_LEAVES, f" ({str(relative)!r}, through a link)")
            if os.path.isfile(file):
                return file
        return None

    return find


class Store:
    """One problem's tensors, each once."""

    def __init__(self, find: Finder) -> None:
        self._find = find
        self._files: dict[str, dict[str, dict]] = {}
        self._keys: dict[bytes, str] = {}
        self._file_bytes = 0

    def add(self, stored: Stored, dtype: str, shape: Sequence[int | None]) -> str:
        """Its key for `stored_tensor`. A size of None is checked only when the problem runs."""
        which = f" ({stored.tensor_key!r} in {stored.path!r})"
        if dtype not in _DTYPES:
            raise NotAProblem(f"it has a stored input of dtype {dtype!r}, which we cannot read")
        if stored.path not in self._files:
            self._files[stored.path] = self._read(stored.path)
        if (tensor := self._files[stored.path].get(stored.tensor_key)) is None:
            raise NotAProblem("a tensor file lacks its tensor", which)
        code, itemsize = _DTYPES[dtype]
        sizes = [stated if wanted is None else wanted for wanted, stated in zip(shape, tensor["shape"], strict=False)]
        if (code, len(shape), sizes) != (tensor["dtype"], len(tensor["shape"]), tensor["shape"]):
            raise NotAProblem("a stored tensor has another shape or dtype than its definition", which)
        # Most are indices that count upwards, and so pack well as differences.
        filters = [{"id": lzma.FILTER_DELTA, "dist": itemsize}, {"id": lzma.FILTER_LZMA2, "preset": 1}]
        packer, data = lzma.LZMACompressor(filters=filters), tensor["data"]
        room, packed = MOST_PACKED_BYTES - sum(map(len, self._keys)), b""
        for start in range(0, len(data), 1 << 20):  # in pieces, to refuse quickly
            if len(packed := packed + packer.compress(data[start : start + (1 << 20)])) > MOST_PACKED_BYTES:
                break
        if (packed := packed + packer.flush()) not in self._keys and len(packed) > room:
            raise NotAProblem(f"its stored tensors take more than {MOST_PACKED_BYTES >> 20} MiB when compressed")
        return self._keys.setdefault(packed, f"t{len(self._keys)}")

    def line(self) -> str:
        """The source's last, if there are any tensors."""
        texts = {key: base64.b64encode(packed).decode() for packed, key in self._keys.items()}
        return f"{STORED_TENSORS} = {texts!r}" if texts else ""

    def _read(self, path: str) -> dict[str, dict]:
        relative = PurePosixPath(path)
        if relative.is_absolute() or ".." in relative.parts or not path.isprintable():
            raise NotAProblem(_LEAVES, f" ({path!r})")
        if (file := self._find(relative)) is None:
            raise NotAProblem("a tensor file is missing from its dataset", f" ({path!r})")
        try:
            self._file_bytes += file.stat().st_size
            if self._file_bytes > MOST_FILE_BYTES:
                raise NotAProblem(f"its tensor files are larger than {MOST_FILE_BYTES >> 20} MiB together")
            return dict(safetensors.deserialize(file.read_bytes()))
        except (OSError, safetensors.SafetensorError) as error:
            detail = f" ({path!r}: {error})"
            raise NotAProblem("a tensor file cannot be read, and may be a Git LFS pointer", detail) from None
