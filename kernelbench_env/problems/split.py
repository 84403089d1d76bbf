"""Which problems are trained on, which are held out, and in what order they come."""

import hashlib
import logging
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.duplicates import Originals

logger = logging.getLogger(__name__)

_DUPLICATES_SHOWN = 3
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


def kept_apart(problems: Sequence[Problem], held_out: Originals) -> Split:
    """Trains on those of `problems` that neither are held out nor nearly duplicate one that is."""
    taken = {problem.id for problem in held_out.problems}
    train, dropped = [], []
    for problem in problems:
        if original := held_out.of(problem):
            dropped.append(problem.id if problem.id == original.id else f"{problem.id} (like {original.id})")
        else:  # two datasets can number their problems alike, and records know a problem by its id
            train.append(problem.model_copy(update={"id": f"train/{problem.id}"}) if problem.id in taken else problem)
    if problems and not train:
        raise InputError("Nothing is left to train on: every problem is in eval_problems, or nearly duplicates one.")
    if dropped:
        logger.info(
            "Dropped %d of %d training problems that are held out or nearly duplicate one that is, such as %s.",
            len(dropped),
            len(problems),
            ", ".join(dropped[:_DUPLICATES_SHOWN]),
        )
    return Split(train, held_out.problems)


def shuffled(problems: Sequence[Problem], seed: int) -> list[Problem]:
    """A new list, in an order that depends on the seed and the ids, and not on the order given or Python's version."""
    return sorted(problems, key=lambda problem: rank(problem.id, seed))


def rank(problem_id: str, seed: int) -> float:
    """What `shuffled` sorts by."""
    return _hash(f"{seed}:{problem_id}")


def _position(problem: Problem) -> float:
    """A fixed place in [0, 1)."""
    if numbered := re.fullmatch(r"([0-9]+)/([0-9]+)", problem.id):
        # Steps of the golden ratio spread evenly, so every level and every range of ids gives up its fair share.
        return (int(numbered[1]) * math.sqrt(2) + int(numbered[2]) * _GOLDEN_RATIO) % 1
    return _hash(problem.id)


def _hash(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48
