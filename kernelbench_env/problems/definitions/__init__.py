"""FlashInfer's and SOL-ExecBench's definitions, from files or the Hub. Nothing of them is executed here.

FlashInfer keeps `definitions/KIND/NAME.json` beside `workloads/KIND/NAME.jsonl`. SOL-ExecBench has a folder for each,
with `definition.json` and `workload.jsonl`, and on the Hub a table with a row for each.
"""

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import MOST_WORKLOADS, Problem
from kernelbench_env.problems.definitions.schema import PREFIX, Definition, Workload, checked, from_json, plain_name
from kernelbench_env.problems.definitions.source import source_of
from kernelbench_env.problems.definitions.stored import Finder, inside
from kernelbench_env.problems.files import MAX_SOURCE_CHARS, NotAProblem, files_under, parsed
from kernelbench_env.problems.tables import hub_name, rows_of, summary
from kernelbench_env.system.resources import numbered_lines, read_text

logger = logging.getLogger(__name__)

_JSON_COLUMNS = ("axes", "inputs", "outputs", "constraints", "workloads")
_COLUMNS = (*Definition.model_fields, "workloads")
_HUB_FILES = ["*definitions/*.json", "*workloads/*.jsonl", "*definition.json", "*workload.jsonl", "*.parquet"]
_NAMES_SHOWN = 3

Placed = dict[Problem, Path]
"""Each with a path that ends in its name, by which namesakes are told apart."""


class _Entry(NamedTuple):
    place: Path
    label: str
    problem: Callable[[], Problem]
    """Raises NotAProblem. It may have to download tensors, so it is called only for those that are wanted."""


def definitions_at(path: Path) -> Placed:
    """Those in a JSON file, or under a folder. Empty if it holds none."""
    return _problems(list(_file_entries(path)), str(path))


def read_definitions(dataset: str, name: str | None = None) -> Placed:
    """All of a dataset's, or those of one name."""
    path, find = Path(os.path.expanduser(dataset)), None
    if not (dataset.strip() and os.path.exists(path)):
        path, find = _snapshot(*hub_name(dataset))
    tables = files_under(path, ".parquet") if path.is_dir() else [path] * (path.suffix.lower() == ".parquet")
    entries = [
        *_file_entries(path, find),
        *_row_entries(tables, find or inside(path if path.is_dir() else path.parent)),
    ]
    if not (wanted := [entry for entry in entries if name in (None, entry.place.name)]):
        raise InputError(f"The dataset {dataset} has no {f'definition {name}' if name else 'definitions'}.")
    return _problems(wanted, dataset)


def _problems(entries: list[_Entry], origin: str) -> Placed:
    problems: Placed = {}
    faults: defaultdict[str, list[str]] = defaultdict(list)
    for entry in entries:
        try:
            problems.setdefault(entry.problem(), entry.place)
        except (NotAProblem, InputError) as error:
            reason, detail = str(error).rstrip("."), getattr(error, "detail", "")
            if len(entries) == 1:
                raise InputError(f"The definition {entry.label} cannot be graded: {reason}{detail}.") from None
            faults[reason].append(entry.place.name + ("" if faults[reason] else detail))
    reasons = "".join(
        f"\n  {len(labels)}: {reason}: {', '.join(labels[:_NAMES_SHOWN])}{', ...' * (len(labels) > _NAMES_SHOWN)}"
        for reason, labels in faults.items()
    )
    if faults and not problems:
        raise InputError(f"No definition in {origin} can be graded:{reasons}")
    if faults:
        count = sum(map(len, faults.values()))
        logger.warning("Left out %d of %d definitions in %s:%s", count, len(entries), origin, reasons)
    return problems


def _problem(record: object, workloads: dict[str, Any], find: Finder) -> Problem:
    """Each workload is under the words for where it stands."""
    definition = checked(record, Definition, "it")
    if not workloads:
        raise NotAProblem("it has no workloads")
    listed = [
        checked(each.get("workload", each) if isinstance(each, dict) else each, Workload, where)
        for where, each in workloads.items()
    ]
    # Or the input that was meant would be drawn at random.
    if unknown := sorted({name for workload in listed for name in workload.inputs} - set(definition.inputs)):
        raise NotAProblem(f"a workload gives an input {unknown[0]!r}, which it does not have")
    name = plain_name(definition.name)
    problem = Problem(id=PREFIX + name, name=name, source=source_of(definition, listed, find))
    parsed(problem.shown)
    return problem


def _require_few(count: int) -> None:
    if count > MOST_WORKLOADS:
        raise NotAProblem(f"it has more than {MOST_WORKLOADS:,} workloads", f" ({count:,})")


def _file_entries(path: Path, find: Finder | None = None) -> Iterator[_Entry]:
    if path.is_dir():
        files = [file for file in files_under(path, ".json") if _seems_a_definition(file)]
    else:
        files = [path] * (path.suffix.lower() == ".json")
    for file in files:
        try:
            name = plain_name(from_json(read_text(file), "it")["name"])
        except (NotAProblem, InputError, TypeError, KeyError):
            name = plain_name(file.stem)  # reading it as a problem will say what is wrong
        place = (file.parent if file.stem in (name, "definition") else file) / name
        roots = [_layout(file)[0], *[path] * path.is_dir()]
        yield _Entry(place, str(file), functools.partial(_from_file, file, find or inside(*roots)))


def _seems_a_definition(file: Path) -> bool:
    """Solutions and settings are JSON too."""
    try:
        text = read_text(file) if file.stat().st_size <= MAX_SOURCE_CHARS else ""
    except (OSError, InputError):
        text = ""
    listed = _layout(file)[1]
    is_placed = file.name == "definition.json" or (listed.name != "workload.jsonl" and os.path.isfile(listed))
    return is_placed or ('"axes"' in text and '"reference"' in text)


def _layout(file: Path) -> tuple[Path, Path]:
    """The folder that its workloads' paths start from, and the file of its workloads."""
    file = Path(os.path.abspath(file))
    beside = file.with_name("workload.jsonl")
    tree = next((folder for folder in file.parents if folder.name == "definitions"), None)
    if tree is None or file.name == "definition.json" or os.path.lexists(beside):
        return file.parent, beside
    return tree.parent, tree.with_name("workloads") / file.relative_to(tree).with_suffix(".jsonl")


def _from_file(file: Path, find: Finder) -> Problem:
    record, listed = from_json(read_text(file), "it"), _layout(file)[1]
    if not os.path.lexists(listed):
        checked(record, Definition, "it")
        raise NotAProblem("it has no workloads", f" (no {listed})")
    lines = {f"line {number} of {listed.name}": line for number, line in numbered_lines(listed)}
    _require_few(len(lines))
    return _problem(record, {where: from_json(line, where) for where, line in lines.items()}, find)


def _row_entries(tables: Iterable[Path], find: Finder) -> Iterator[_Entry]:
    for table in tables:
        for row in rows_of(str(table), _COLUMNS):
            if "reference" in row.values:
                name = plain_name(row.values.get("name"))
                yield _Entry(table / name, name, functools.partial(_from_row, row.values, find))


def _from_row(values: dict[str, Any], find: Finder) -> Problem:
    texts = {column: text for column in _JSON_COLUMNS if isinstance(text := values.get(column), str)}
    record = values | {column: from_json(text, f"its column {column}") for column, text in texts.items()}
    if not isinstance(workloads := record.get("workloads", []), list):
        raise NotAProblem("its workloads are not a list")
    _require_few(len(workloads))
    return _problem(record, {f"workload {n}": each for n, each in enumerate(workloads, start=1)}, find)


def _snapshot(name: str, revision: str) -> tuple[Path, Finder]:
    """Tensor files are fetched one by one, since most of a dataset's are too large for us."""
    import huggingface_hub
    from huggingface_hub import errors

    def fetched(download: Callable[..., Any], **options: Any) -> Path:
        try:
            return Path(download(name, repo_type="dataset", **options))
        except errors.RemoteEntryNotFoundError:
            raise
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise InputError(
                f"The dataset {name} is not a local path, and the Hub does not have it{revision and f' at {revision}'} "
                "or denies access to it."
            ) from error
        except Exception as error:  # each HTTP client that the Hub library has used raises its own
            raise HostError(
                f"Cannot load {name} from the Hugging Face Hub, which may be unreachable: {summary(error)}\n"
                "Set `problems` to a folder of definitions."
            ) from error

    def find(relative: PurePosixPath) -> Path | None:
        try:
            return fetched(huggingface_hub.hf_hub_download, filename=str(relative), revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            return None

    folder = fetched(huggingface_hub.snapshot_download, revision=revision or None, allow_patterns=_HUB_FILES)
    return folder, find
