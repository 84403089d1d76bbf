"""Reads numbered problems from the Hub, a KernelBench checkout, or parquet and JSONL files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.files import files_under
from kernelbench_env.resources import checked_record, read_json_lines, read_text

DEFAULT_DATASET = "ScalingIntelligence/KernelBench"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ALTERNATIVES = (
    "Set `dataset` to a KernelBench checkout or to parquet or JSONL files, "
    "or set `problems` to `starter` or to your own files."
)

Levels = dict[int, dict[int, Problem]]


class _Row(BaseModel):
    """The Hub's columns."""

    code: str
    level: int = Field(ge=0)
    name: str | None = None
    problem_id: int = Field(ge=0)


def read_dataset(dataset: str) -> Levels:
    """Problems by level, then by id. Rows come in no particular order, so a position means nothing."""
    levels: Levels = {}
    for row in _rows(dataset):
        problem_id = f"{row.level}/{row.problem_id}"
        source = row.code.removeprefix("\ufeff").replace("\r\n", "\n")
        problem = Problem(id=problem_id, name=row.name or problem_id, level=row.level, source=source)
        if levels.setdefault(row.level, {}).setdefault(row.problem_id, problem).source != source:
            raise InputError(f"The dataset {dataset} has two different problems with the id {problem_id}.")
    if not levels:
        raise InputError(
            f"There are no problems in the dataset {dataset}. "
            "Expected folders such as level1 with files such as 19_ReLU.py, or parquet or JSONL files."
        )
    return levels


def _rows(dataset: str) -> Iterable[_Row]:
    path = Path(os.path.expanduser(dataset))
    if dataset.strip() and os.path.isdir(path):
        return _folder_rows(path)
    if os.path.isfile(path):
        return _parquet_rows([path]) if path.suffix.lower() == ".parquet" else read_json_lines(path, _Row)
    if _HUB_NAME.fullmatch(dataset) and path.suffix not in (".parquet", ".jsonl", ".json"):
        return _hub_rows(dataset)
    raise InputError(f"The dataset {dataset!r} is not a file, a folder, or a Hub name such as {DEFAULT_DATASET}.")


def _folder_rows(folder: Path) -> Iterable[_Row]:
    if rows := list(_checkout_rows(folder / "KernelBench")) or list(_checkout_rows(folder)):
        return rows
    if parquet_files := files_under(folder, ".parquet"):
        return _parquet_rows(parquet_files)
    return [row for path in files_under(folder, ".jsonl") for row in read_json_lines(path, _Row)]


def _checkout_rows(folder: Path) -> Iterator[_Row]:
    for path in sorted(folder.glob("level*/*.py")):
        if match := re.fullmatch(r"level_?([0-9]+)/([0-9]+)_.*", f"{path.parent.name}/{path.name}"):
            yield _Row(code=read_text(path), level=int(match[1]), name=path.stem, problem_id=int(match[2]))


def _parquet_rows(paths: list[Path]) -> Iterator[_Row]:
    datasets = _import_datasets()
    for path in paths:
        try:
            # Streamed, so that nothing is copied into a cache that could outlive an edit of the file.
            records = list(datasets.load_dataset("parquet", data_files=_literal(path), split="train", streaming=True))
        except Exception as error:  # datasets and pyarrow share no base class
            raise InputError(f"Cannot read {path} as parquet: {_summary(error)}") from error
        for number, record in enumerate(records, start=1):
            yield checked_record(record, _Row, f"{path}, row {number}")


def _literal(path: Path) -> str:
    """`datasets` takes every path for a glob pattern."""
    return glob.escape(str(path.absolute()))


def _hub_rows(name: str) -> Iterator[_Row]:
    datasets = _import_datasets()
    try:
        splits = datasets.load_dataset(name)
    except datasets.exceptions.DatasetNotFoundError as error:
        raise InputError(
            f"The dataset {name} is not a local path, and the Hub does not have it or denies access to it. "
            + _ALTERNATIVES
        ) from error
    except Exception as error:  # each HTTP client that the Hub library has used raises its own
        raise HostError(
            f"Cannot load {name} from the Hugging Face Hub, which may be unreachable: {_summary(error)}\n"
            + _ALTERNATIVES
        ) from error
    for split, records in splits.items():
        for number, record in enumerate(records, start=1):
            yield checked_record(record, _Row, f"{name}, split {split}, row {number}")


def _import_datasets() -> Any:
    """Imported on demand: it takes seconds, and a scoring host need not have it."""
    try:
        import datasets
    except ImportError as error:
        raise HostError(
            "Reading the Hub or parquet files needs the `datasets` package. "
            "Install it, or set `dataset` to a KernelBench checkout or to JSONL files."
        ) from error
    return datasets


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
