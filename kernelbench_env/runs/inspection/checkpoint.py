"""Whether a trainer's checkpoint is whole. Nothing in it is run, and files are read in pieces."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelbench_env.errors import InputError
from kernelbench_env.runs.inspection.shards import archive_damage, shard_damage
from kernelbench_env.system.resources import read_text

_WEIGHTS = (".safetensors", ".distcp", ".pt", ".pth", ".bin")
_NUMBERED = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")
_PIECE = 1 << 24


def inspect_checkpoint(path: Path, damage: list[str]) -> dict[str, Any]:
    """`path` is one file, or a folder that is searched to any depth. Appends to `damage`."""
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    weights = [file for file in paths if file.suffix in _WEIGHTS and not file.is_dir()]
    if not weights:
        damage.append(f"{path} holds no weights. Expected files that end in {', '.join(_WEIGHTS)}.")

    files: dict[str, dict[str, Any]] = {}
    tensors: dict[Path, set[str]] = {}
    for file in weights:
        try:
            with file.open("rb") as data:
                found = {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(data, "sha256").hexdigest()}
            if file.suffix == ".safetensors":
                tensors[file] = _safetensors(file, damage)
                found["tensors"] = len(tensors[file])
            elif file.suffix != ".distcp" and (reason := archive_damage(file, 0, file.stat().st_size, required=False)):
                damage.append(f"{file} {reason}")
            files[str(file.relative_to(path)) if path.is_dir() else file.name] = found
        except OSError as error:
            damage.append(f"Cannot read {file}: {error.strerror or error}")

    if path.is_dir():
        damage.extend(_missing_numbers(weights))
    for index in (file for file in paths if file.name.endswith(".safetensors.index.json")):
        damage.extend(_index_damage(index, tensors))
    for folder in sorted({file.parent for file in paths if file.suffix == ".distcp" or file.name == ".metadata"}):
        damage.extend(shard_damage(folder))
    return {"path": str(path), "files": files}


def _safetensors(file: Path, damage: list[str]) -> set[str]:
    """The names of the file's tensors. Opening it verifies that they fill it exactly."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, framework="pt") as stored:
            names = stored.keys()
            bad = [name for name in names if not _finite(stored.get_tensor(name))]
    except SafetensorError as error:
        damage.append(f"{file} is not a complete safetensors file: {error}")
        return set()
    if bad:
        damage.append(f"{file} has NaN or infinity in {len(bad)} of its tensors, first in {bad[0]}.")
    return set(names)


def _finite(tensor: Any) -> bool:
    import torch

    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.dtype == torch.float4_e2m1fn_x2:
        return True  # these have no way to write NaN or infinity
    pieces = tensor.reshape(-1).split(_PIECE)
    # torch has no isfinite for most 8-bit floats.
    return all((piece.float() if piece.element_size() == 1 else piece).isfinite().all() for piece in pieces)


def _missing_numbers(files: list[Path]) -> Iterator[str]:
    series = {(file.parent, m[1], m[3], m[4]) for file in files if (m := _NUMBERED.fullmatch(file.name))}
    for folder, stem, total, suffix in sorted(series):
        names = [folder / f"{stem}-{number:05}-of-{total}{suffix}" for number in range(int(total) + 1)]
        expected = names[:-1] if names[0].exists() else names[1:]  # some writers count from 0
        yield from (f"{file} is missing." for file in expected if not file.exists())


def _index_damage(index: Path, tensors: Mapping[Path, set[str]]) -> Iterator[str]:
    try:
        places = {name: index.parent / file for name, file in json.loads(read_text(index))["weight_map"].items()}
    except (InputError, ValueError, KeyError, TypeError, AttributeError):
        yield f"{index} is damaged: it has no readable weight_map."
        return
    for file in sorted(set(places.values())):
        absent = [name for name, place in places.items() if place == file and name not in tensors.get(file, ())]
        if file not in tensors:
            yield f"{file} is missing."
        elif absent and tensors[file]:
            yield f"{file} lacks {len(absent)} of the tensors that {index.name} lists, first {absent[0]}."
