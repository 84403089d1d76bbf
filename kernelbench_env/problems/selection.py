"""Which problems a selection such as `1,2,-1/19` names."""

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.dataset import DEFAULT_DATASET, Levels, OnParsed, read_corpus, read_levels
from kernelbench_env.problems.definitions import definitions_at, read_definitions
from kernelbench_env.problems.duplicates import Originals
from kernelbench_env.problems.files import check_source, files_under, problems_at, starter_problems
from kernelbench_env.problems.generator import generated_problems
from kernelbench_env.problems.split import Split, kept_apart
from kernelbench_env.system.resources import read_text

logger = logging.getLogger(__name__)

DEFAULT_PROBLEMS = "1,2,3"

_RANGE = r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?"
_NUMBERED = re.compile(rf"([0-9]{{1,9}})(?:\s*/\s*{_RANGE})?")
_STARTER = re.compile(r"starter(?:/(\w+))?", re.IGNORECASE)
_GENERATED = re.compile(rf"generated/(llm/)?(cpu/)?{_RANGE}(?::{_RANGE})?", re.IGNORECASE)
_ROWS = re.compile(r"all|row/[0-9a-f]+", re.IGNORECASE)
_DEFINITIONS = re.compile(r"definitions(?:/([\w.-]+))?", re.IGNORECASE)
_KINDS = (_NUMBERED, _STARTER, _GENERATED, _ROWS, _DEFINITIONS)
_EXPECTED = (
    "Expected `starter`, `starter/NAME`, a selection such as `1,2` or `1/19,2/1-40`, `all`, `generated/0-999`, "
    "`generated/llm/0-999`, `definitions`, or a file or folder."
)

Found = dict[Problem, Path | None]
"""Each with its file, if it is one of the user's."""


def load_problems(problems: str, dataset: str = DEFAULT_DATASET) -> list[Problem]:
    """Every problem that a comma-separated list names, once each, in the list's order. `-TERM` leaves some out.

    The dataset is read only if the list has a level, one of its ids, `all` or `definitions` in it.
    """
    return _load(problems, dataset)


def load_apart(problems: str, dataset: str, held_out: list[Problem]) -> Split:
    """Trains on what the list names, less the held-out problems and their near-duplicates."""
    originals = Originals(held_out)
    return kept_apart(_load(problems, dataset, originals.compare_ahead), originals)


def _load(problems: str, dataset: str, on_parsed: OnParsed | None = None) -> list[Problem]:
    levels = functools.cache(lambda: read_levels(dataset))
    corpus = functools.cache(lambda: read_corpus(dataset, on_parsed))
    found: Found = {}
    excluded: Found = {}
    for term, excludes in _terms(problems):
        (excluded if excludes else found).update(_resolve(term, dataset, levels, corpus))
    if not (kept := {problem: file for problem, file in found.items() if problem not in excluded}):
        raise InputError(f"No problems are left in the selection {problems}.")
    return _told_apart(kept)


def load_problem(spec: str, dataset: str = DEFAULT_DATASET) -> Problem:
    """The one problem that an id or a file's path names."""
    problems = load_problems(spec, dataset)
    if len(problems) > 1:
        raise InputError(f"{spec} names {len(problems)} problems. Expected one, such as 1/19, starter/relu or a file.")
    return problems[0]


def _exists(term: str) -> bool:
    return os.path.exists(os.path.expanduser(term))


def _terms(problems: str) -> list[tuple[str, bool]]:
    """Each with whether it excludes."""
    parts = [problems] if _exists(problems) else [term for part in problems.split(",") if (term := part.strip())]
    if not parts:
        raise InputError(f"No problems are selected. {_EXPECTED}")
    terms = [(part[1:].strip(), True) if part[0] == "-" and not _exists(part) else (part, False) for part in parts]
    for term, _ in terms:  # all of them first, so that a typo does not wait for a download
        if not (any(kind.fullmatch(term) for kind in _KINDS) or _exists(term)):
            raise InputError(f"Cannot find the problems {term!r}: there is no such file or folder. {_EXPECTED}")
    return terms


def _resolve(term: str, dataset: str, levels: Callable[[], Levels], corpus: Callable[[], dict[str, Problem]]) -> Found:
    if starter := _STARTER.fullmatch(term):
        problems = starter_problems(starter[1] and starter[1].lower())
    elif numbered := _NUMBERED.fullmatch(term):
        ids = _range(term, numbered[2], numbered[3]) if numbered[2] else None
        problems = _pick(levels(), int(numbered[1]), ids, term, dataset)
    elif _exists(term):
        return _at(Path(os.path.expanduser(term)))
    elif defined := _DEFINITIONS.fullmatch(term):
        return dict(read_definitions(dataset, defined[1]))
    elif generated := _GENERATED.fullmatch(term):
        grades = _range(term, generated[5], generated[6]) if generated[5] else None
        numbers = _range(term, generated[3], generated[4])
        problems = generated_problems(numbers, not generated[2], grades, llm=bool(generated[1]))
    elif term.lower() == "all":
        problems = list(corpus().values())
    elif term.lower() in corpus():
        problems = [corpus()[term.lower()]]
    else:
        raise InputError(f"The dataset {dataset} has no problem {term}.")
    return dict.fromkeys(problems)


def _at(path: Path) -> Found:
    if not (found := Found(definitions_at(path))):
        return dict(problems_at(path))
    for file in files_under(path, ".py"):
        if "get_init_inputs" in read_text(file):  # the others are the definitions' references, solutions and tests
            found |= problems_at(file)
    return found


def _range(term: str, first: str, last: str | None) -> range:
    if not (numbers := range(int(first), int(last or first) + 1)):
        raise InputError(f"The range in {term} runs backwards. Did you mean {last}-{first}?")
    return numbers


def _told_apart(found: Found) -> list[Problem]:
    """A file's id is its name. Files that share one get as many of their folders as it takes."""
    namesakes: defaultdict[str, dict[Problem, tuple[str, ...]]] = defaultdict(dict)
    for problem, file in found.items():
        if file:
            namesakes[problem.id][problem] = Path(os.path.abspath(file)).parts
    renamed: dict[Problem, Problem] = {}
    for paths in namesakes.values():
        longest = max(map(len, paths.values()))
        depth = next((n for n in range(1, longest) if len({p[-n:] for p in paths.values()}) == len(paths)), longest)
        if depth > 1:
            renamed |= {old: old.model_copy(update={"id": "/".join(parts[-depth:])}) for old, parts in paths.items()}
    return [renamed.get(problem, problem) for problem in found]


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
