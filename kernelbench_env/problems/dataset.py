"""Turns a dataset's rows into problems.

Asked for by level, a dataset must be sound, or figures would silently cover fewer problems. Taken whole, as a corpus,
its bad rows are skipped and counted.
"""

import ast
import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator

from pydantic import BaseModel, Field, ValidationError

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.files import NotAProblem, defined_names, parsed, require_names
from kernelbench_env.problems.tables import Row, rows_of
from kernelbench_env.system.resources import checked_record

logger = logging.getLogger(__name__)

DEFAULT_DATASET = "ScalingIntelligence/KernelBench"

# KernelBench's and Ops-6K's, KernelBook's, and Dr. Kernel's.
_CODE_COLUMNS = ("code", "python_code", "reward_model.ground_truth")
_CLASS_COLUMNS = ("entry_point", "extra_info.entry_point")
_NAME_COLUMNS = ("name", "extra_info.uuid", *_CLASS_COLUMNS)
_ID_DIGITS = 12
# Some of KernelBook's rows import these from the tool that collected them, which no package installs.
_HELPERS_IMPORT = re.compile(r"^from _paritybench_helpers import ([\w, ]+)$", re.MULTILINE)
_HELPERS = {
    "_mock_config": """class _mock_config(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]
""",
    "_mock_layer": """def _mock_layer(in_features=0, out_features=0, *unused, **options):
    from torch import nn

    layer = nn.Linear(in_features, out_features, **options) if in_features and out_features else nn.ReLU()
    layer.expansion = 1
    return layer
""",
}

Levels = dict[int, dict[int, Problem]]
OnParsed = Callable[[str, ast.Module], None]
"""Is lent each row's source and tree. Parsing is most of a large run's start, and the trees are too big to keep."""


class _Numbered(BaseModel):
    """KernelBench's columns on the Hub."""

    code: str
    level: int = Field(ge=0)
    name: str | None = None
    problem_id: int = Field(ge=0)

    def problem(self) -> Problem:
        problem_id = f"{self.level}/{self.problem_id}"
        return Problem(id=problem_id, name=self.name or problem_id, level=self.level, source=_plain(self.code))


def read_levels(dataset: str) -> Levels:
    """Problems by level, then by id. Rows come in no particular order, so a position means nothing."""
    levels: Levels = {}
    for place, values, damage in _rows(dataset):
        if damage:
            raise InputError(f"{place}: {damage}. Expected one object a line.")
        if "code" in values and not {"level", "problem_id"} & set(values):
            raise InputError(f"{place} has no level or problem_id. To take every row of a dataset, select `all`.")
        row = checked_record(values, _Numbered, place)
        problem = row.problem()
        if levels.setdefault(row.level, {}).setdefault(row.problem_id, problem).source != problem.source:
            raise InputError(f"The dataset {dataset} has two different problems with the id {problem.id}.")
    if not levels:
        raise _empty(dataset)
    return levels


def read_corpus(dataset: str, on_parsed: OnParsed | None = None) -> dict[str, Problem]:
    """By id, every row that is a problem."""
    problems: dict[str, Problem] = {}
    faults: Counter[str] = Counter()
    first_places: dict[str, str] = {}
    for row in _rows(dataset):
        try:
            problem = _problem(row, on_parsed)
            if problems.setdefault(problem.id, problem) is not problem:
                raise NotAProblem("it repeats an earlier row's code or id")
        except NotAProblem as fault:
            faults[str(fault)] += 1
            first_places.setdefault(str(fault), row.place)
    counts = "".join(f"\n  {count}: {fault} (first at {first_places[fault]})" for fault, count in faults.most_common())
    if not problems:
        raise _empty(dataset, counts)
    if faults:
        logger.warning(
            "Skipped %d of %d rows of %s:%s", faults.total(), faults.total() + len(problems), dataset, counts
        )
    return problems


def is_corpus_row(problem: Problem) -> bool:
    """Whether it is a row without a level, as it was published."""
    return problem.id.removeprefix("train/") == _row_id(problem.source)


def _row_id(source: str) -> str:
    """By content, so that an id survives a new order, a new revision, and a move from the Hub to files."""
    return f"row/{hashlib.sha256(source.encode()).hexdigest()[:_ID_DIGITS]}"


def _rows(dataset: str) -> Iterator[Row]:
    """Each has its code under `code`, whichever column that came from."""
    location, named, column = dataset.rpartition("#")
    if not named or os.path.exists(os.path.expanduser(dataset)):
        location, column = dataset, ""
    choices = (column,) if column else _CODE_COLUMNS
    for row in rows_of(location, dict.fromkeys((*choices, *_NAME_COLUMNS, "level", "problem_id"))):
        code = next((row.values[choice] for choice in choices if choice in row.values), None)
        others = {key: value for key, value in row.values.items() if key != "code"}
        yield row._replace(values=others if code is None else others | {"code": code})


def _problem(row: Row, on_parsed: OnParsed | None) -> Problem:
    if row.damage:
        raise NotAProblem(f"it is {row.damage}")
    if not isinstance(code := row.values.get("code"), str):
        raise NotAProblem("it has no code")
    source = _HELPERS_IMPORT.sub(_helpers, _plain(code))
    module = parsed(source)
    defined = defined_names(module)
    if (entry := _text(row, _CLASS_COLUMNS) or "Model") != "Model":
        if entry not in defined:
            raise NotAProblem("it does not define its entry point")
        if "Model" in defined:  # giving the name to the entry point would break the code that uses it
            raise NotAProblem("its Model is not its entry point")
        source = f"{source.rstrip()}\n\n\nModel = {entry}\n"
        defined.add("Model")
    require_names(defined)
    if on_parsed:
        on_parsed(source, module)
    if "level" in row.values and "problem_id" in row.values:
        try:
            return _Numbered.model_validate(row.values | {"code": source}).problem()
        except ValidationError:
            pass  # a table's own kind of level or id
    problem_id = _row_id(source)
    return Problem(id=problem_id, name=_text(row, _NAME_COLUMNS) or problem_id, source=source)


def _helpers(statement: re.Match[str]) -> str:
    names = [name.strip() for name in statement[1].split(",")]
    return "\n\n".join(_HELPERS[name] for name in names) + "\n" if set(names) <= set(_HELPERS) else statement[0]


def _text(row: Row, columns: tuple[str, ...]) -> str:
    """The first that is printable text."""
    values = (row.values.get(column) for column in columns)
    return next((value for value in values if isinstance(value, str) and value and value.isprintable()), "")


def _plain(code: str) -> str:
    return code.removeprefix("\ufeff").replace("\r\n", "\n")


def _empty(dataset: str, counts: str = "") -> InputError:
    return InputError(
        f"There are no problems in the dataset {dataset}. Expected folders such as level1 with files such as "
        f"19_ReLU.py, or a table with the code in {', '.join(_CODE_COLUMNS)} or the column that DATASET#COLUMN names. "
        "For FlashInfer's or SOL-ExecBench's, select `definitions`." + counts
    )
