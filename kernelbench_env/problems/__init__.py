"""Problems: which ones the `problems` setting names, the train/eval split, and the order of training."""

import functools
import hashlib
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.dataset import DEFAULT_DATASET, Levels, read_dataset
from kernelbench_env.problems.files import check_source, problems_at, starter_problems

__all__ = [
    "DEFAULT_DATASET",
    "DEFAULT_PROBLEMS",
    "Split",
    "load_problem",
    "load_problems",
    "shuffled",
    "split_problems",
]


logger = logging.getLogger(__name__)

DEFAULT_PROBLEMS = "1,2,3"

_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*/\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?)?")
_STARTER = re.compile(r"starter(?:/(\w+))?", re.IGNORECASE)
_EXPECTED = "Expected `starter`, `starter/NAME`, a selection such as `1,2` or `1/19,2/1-40`, or a file or folder."


def load_problems(problems: str, dataset: str = DEFAULT_DATASET) -> list[Problem]:
    """Every problem that a comma-separated list names, once each, in the list's order.

    The dataset is read only if the list has a level or an id in it.
    """
    levels = functools.cache(lambda: read_dataset(dataset))
    found: dict[str, Problem] = {}
    for term in _terms(problems):
        for problem in _resolve(term, dataset, levels):
            if found.setdefault(problem.id, problem) != problem:
                raise InputError(f"Two different problem files in {problems} are named {problem.id}. Rename one.")
    return list(found.values())


def load_problem(spec: str, dataset: str = DEFAULT_DATASET) -> Problem:
    """The one problem that `LEVEL/ID`, `starter/NAME` or a file's path names."""
    problems = load_problems(spec, dataset)
    if len(problems) > 1:
        raise InputError(f"{spec} names {len(problems)} problems. Expected one, such as 1/19, starter/relu or a file.")
    return problems[0]


def _terms(problems: str) -> list[str]:
    is_one_path = os.path.exists(os.path.expanduser(problems))  # a path can have a comma in it
    terms = [problems] if is_one_path else [term for part in problems.split(",") if (term := part.strip())]
    if not terms:
        raise InputError(f"No problems are selected. {_EXPECTED}")
    for term in terms:  # all of them first, so that a typo does not wait for a download
        if not (_NUMBERED.fullmatch(term) or _STARTER.fullmatch(term) or os.path.exists(os.path.expanduser(term))):
            raise InputError(f"Cannot find the problems {term!r}: there is no such file or folder. {_EXPECTED}")
    return terms


def _resolve(term: str, dataset: str, levels: Callable[[], Levels]) -> list[Problem]:
    if starter := _STARTER.fullmatch(term):
        return starter_problems(starter[1] and starter[1].lower())
    numbered = _NUMBERED.fullmatch(term)
    if not numbered:
        return problems_at(Path(os.path.expanduser(term)))
    level, first, last = numbered.groups()
    ids = range(int(first), int(last or first) + 1) if first else None
    if ids is not None and not ids:
        raise InputError(f"The range {term} runs backwards. Did you mean {level}/{last}-{first}?")
    return _pick(levels(), int(level), ids, term, dataset)


def _pick(levels: Levels, level: int, ids: range | None, term: str, dataset: str) -> list[Problem]:
    if level not in levels:
        raise InputError(
            f"The dataset {dataset} has no level {level}, only {', '.join(map(str, sorted(levels)))}. "
            "Each id needs its level, as in 1/19,1/20."
        )
    available = levels[level]
    picked = [available[number] for number in sorted(available) if ids is None or number in ids]
    extent = f"The ids of level {level} run from {min(available)} to {max(available)}."
    if not picked:
        raise InputError(f"The dataset {dataset} has no problem {term}. {extent}")
    if ids is not None and len(picked) < len(ids):
        logger.warning("The dataset has only %d of the %d problems in %s. %s", len(picked), len(ids), term, extent)
    for problem in picked:
        check_source(problem.source, f"Problem {problem.id} of {dataset}")
    return picked


_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Split(NamedTuple):
    train: list[Problem]
    held_out: list[Problem]


def split_problems(problems: Sequence[Problem], eval_fraction: float) -> Split:
    """Holds out about `eval_fraction` of the problems, by their ids alone, so that runs can be compared.

    Only where that would leave a side empty does the selection matter: one problem then changes sides, or, in a
    selection too small to spare one, all serve as both. A fraction of 0 or 1 asks for an empty side, and gets it.
    """
    if not 0 <= eval_fraction <= 1:
        raise InputError(f"eval_fraction must be from 0 to 1, not {eval_fraction}.")
    held_ids = {problem.id for problem in problems if _position(problem) < eval_fraction}
    if problems and 0 < eval_fraction < 1 and len(held_ids) in (0, len(problems)):
        if round(len(problems) * min(eval_fraction, 1 - eval_fraction), 6) < 1:
            logger.warning(
                "A selection of %d is too small to split at eval_fraction %g: it serves for both training and "
                "evaluation, so evaluation does not measure unseen problems.",
                len(problems),
                eval_fraction,
            )
            return Split(list(problems), list(problems))
        nearest = min(problems, key=lambda problem: abs(_position(problem) - eval_fraction))
        held_ids ^= {nearest.id}
    return Split(
        train=[problem for problem in problems if problem.id not in held_ids],
        held_out=[problem for problem in problems if problem.id in held_ids],
    )


def shuffled(problems: Sequence[Problem], seed: int) -> list[Problem]:
    """A new list, in an order that depends on the seed and the ids, and not on the order given or Python's version."""
    return sorted(problems, key=lambda problem: _hash(f"{seed}:{problem.id}"))


def _position(problem: Problem) -> float:
    """A fixed place in [0, 1)."""
    if numbered := re.fullmatch(r"([0-9]+)/([0-9]+)", problem.id):
        # Steps of the golden ratio spread evenly, so every level and every range of ids gives up its fair share.
        return (int(numbered[1]) * math.sqrt(2) + int(numbered[2]) * _GOLDEN_RATIO) % 1
    return _hash(problem.id)


def _hash(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48
