"""The rows of a dataset, from the Hub, a KernelBench checkout, or parquet and JSONL files."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problems.files import files_under
from kernelbench_env.system.resources import numbered_lines, read_text

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_ALTERNATIVES = (
    "Set `dataset` to a KernelBench checkout or to parquet or JSONL files, "
    "or set `problems` to `starter` or to your own files."
)
_BATCH_ROWS = 1024


class Row(NamedTuple):
    place: str
    values: dict[str, Any]
    """A column inside another is named with dots. One that is missing or null is left out."""
    damage: str = ""
    """Why it could not be read."""


def rows_of(dataset: str, columns: Collection[str]) -> Iterable[Row]:
    """Only these columns are read: the others of a public corpus hold whole prompts and kernels."""
    path = Path(os.path.expanduser(dataset))
    if dataset.strip() and os.path.isdir(path):
        return _folder_rows(path, columns)
    if os.path.isfile(path):
        return (_parquet_rows if path.suffix.lower() == ".parquet" else _json_rows)(path, columns)
    return _hub_rows(*hub_name(dataset), columns)


def hub_name(dataset: str) -> tuple[str, str]:
    """Of a dataset that is not a local path, with its revision, which may be empty."""
    if (hub := _HUB_NAME.fullmatch(dataset)) and Path(dataset).suffix not in (".parquet", ".jsonl", ".json"):
        return hub[1], hub[2] or ""
    raise InputError(f"The dataset {dataset!r} is not a file, a folder, or a Hub name such as OWNER/NAME.")


def _folder_rows(folder: Path, columns: Collection[str]) -> Iterable[Row]:
    if rows := list(_checkout_rows(folder / "KernelBench")) or list(_checkout_rows(folder)):
        return rows
    if parquet_files := files_under(folder, ".parquet"):
        return (row for path in parquet_files for row in _parquet_rows(path, columns))
    return (row for path in files_under(folder, ".jsonl") for row in _json_rows(path, columns))


def _checkout_rows(folder: Path) -> Iterator[Row]:
    for path in sorted(folder.glob("level*/*.py")):
        if match := re.fullmatch(r"level_?([0-9]+)/([0-9]+)_.*", f"{path.parent.name}/{path.name}"):
            values = {"code": read_text(path), "level": int(match[1]), "name": path.stem, "problem_id": int(match[2])}
            yield Row(str(path), values)


def _json_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    for number, line in numbered_lines(path):
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            yield Row(place, {}, "not valid JSON")
        else:
            yield Row(place, _values(record, columns), "" if isinstance(record, dict) else "not an object")


def _parquet_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _batch_rows(file.iter_batches(_BATCH_ROWS, columns=list(columns)), columns, str(path))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as parquet: {summary(error)}") from error


def _hub_rows(name: str, revision: str, columns: Collection[str]) -> Iterator[Row]:
    datasets = _import_datasets()
    try:
        splits = datasets.load_dataset(name, revision=revision or None)
    except datasets.exceptions.DatasetNotFoundError as error:
        raise InputError(
            f"The dataset {name} is not a local path, and the Hub does not have it{revision and f' at {revision}'} "
            f"or denies access to it. {_ALTERNATIVES}"
        ) from error
    except Exception as error:  # each HTTP client that the Hub library has used raises its own
        raise HostError(
            f"Cannot load {name} from the Hugging Face Hub, which may be unreachable: {summary(error)}\n"
            + _ALTERNATIVES
        ) from error
    outer = {part for column in columns for part in (column, column.partition(".")[0])}
    for split, records in splits.items():
        table = records.data.table.select([column for column in records.column_names if column in outer])
        yield from _batch_rows(table.to_batches(_BATCH_ROWS), columns, f"{name}, split {split}")


def _batch_rows(batches: Iterable[Any], columns: Collection[str], origin: str) -> Iterator[Row]:
    for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), start=1):
        yield Row(f"{origin}, row {number}", _values(record, columns))


def _values(record: Any, columns: Collection[str]) -> dict[str, Any]:
    values = {}
    for column in columns:
        value = record
        for key in [column] if isinstance(record, dict) and column in record else column.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            values[column] = value
    return values


def _import_datasets() -> Any:
    """Imported on demand: it takes seconds, and a scoring host need not have it."""
    try:
        import datasets
    except ImportError as error:
        raise HostError(
            "Reading the Hub needs the `datasets` package. "
            "Install it, or set `dataset` to a KernelBench checkout or to JSONL files."
        ) from error
    return datasets


def summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
