"""Squares the groups that a subclass returns with those that were played, so that the records stay true.

A subclass may copy, rescore, reorder, drop or add groups and their rows. A copy is recognised by its tokens, so a
group needs no marker that it could lose. Identity counts first, because different turns can hold equal rows.
"""

import math
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from kernelbench_env.errors import InputError
from kernelbench_env.rollout.groups import Attempt, Group, counted_scores
from kernelbench_env.runs.records import DropCause, Outcome

_COLUMNS = ("masks", "scores", "inference_logprobs", "overrides", "messages", "advantages", "ref_logprobs")


def rows_of(data: Mapping[str, Any], played: Sequence[Group]) -> list[Attempt | None]:
    """What each row was made from, or None if it has new tokens. Equal rows are matched to their episodes in turn."""
    known: dict[tuple[int, ...], list[Attempt]] = {}
    for group in sorted(played, key=lambda group: _likeness(data, group), reverse=True):
        for row in group.rows:
            known.setdefault(_tokens(row), []).append(row)
    rows: list[Attempt | None] = []
    for tokens in data["tokens"]:
        equal = known.get(tuple(tokens), [])
        rows.append(equal.pop(0) if len(equal) > 1 else next(iter(equal), None))
    return rows


def reconciled(played: Sequence[Group], returned: Any, problem_id: str, group_size: int) -> list[Group]:
    """One Group for each that was played, then one for each that was added. `returned` is a group, a list or None."""
    listed = [data for data in (returned if isinstance(returned, list | tuple) else [returned]) if data is not None]
    edited = [_checked(data, group_size) for data in listed]
    sources = _sources(listed, [group for group in played if group.data])
    claimed: dict[int, Group] = {}
    added: list[Group] = []
    rollout = played[0].outcome.rollout if played else uuid.uuid4().hex
    for place, data in enumerate(edited):
        if source := sources.get(place):
            rows = rows_of(data, [source])
            if not any(rows) and len(rows) == len(source.rows):  # every row was rewritten, so only its place tells
                rows = list(source.rows)
            claimed[id(source)] = Group(_rescored(source, data, rows), source.samples, data)
        else:
            added.append(Group(Outcome(rollout=rollout, problem=problem_id, extra=len(added) + 1), (), data))
    own = [claimed.get(id(group)) or group.dropped(DropCause.FILTERED) if group.data else group for group in played]
    return own + added


def _sources(returned: Sequence[Mapping[str, Any]], offered: Sequence[Group]) -> dict[int, Group]:
    """By place, the group that each was made from. The closest pairs go first, and a group is claimed once."""
    likeness = {(n, m): _likeness(data, group) for n, data in enumerate(returned) for m, group in enumerate(offered)}
    known = {n for (n, _), signs in likeness.items() if any(signs)}
    pairs: dict[int, int] = {}
    for n, m in sorted(likeness, key=likeness.__getitem__, reverse=True):
        by_place = n == m and n not in known and len(returned) == len(offered)
        if (any(likeness[n, m]) or by_place) and n not in pairs and m not in pairs.values():
            pairs[n] = m
    return {n: offered[m] for n, m in pairs.items()}


def _likeness(data: Mapping[str, Any], group: Group) -> tuple[bool, int, int]:
    """Whether it is the very group, how many rows are the very same lists, and how many are equal."""
    same = set(map(id, data["tokens"])) & set(map(id, group.data.get("tokens", ())))
    equal = Counter(map(tuple, data["tokens"])) & Counter(map(_tokens, group.rows))
    return data is group.data, len(same), equal.total()


def _tokens(row: Attempt) -> tuple[int, ...]:
    prompt, completion = row.turn.replies[-1]
    return (*prompt.tokens, *completion.tokens)


def _rescored(source: Group, data: dict[str, Any], rows: Sequence[Attempt | None]) -> Outcome:
    tied = dict(zip(source.outcome.episodes, source.outcome.tied_rewards, strict=True))
    places: dict[int, int] = {}
    for place, row in enumerate(rows):
        if row:
            places.setdefault(row.sample.episode, place)  # a later copy fills an ended episode's place
    counted = counted_scores(data)
    return source.outcome.model_copy(
        update={
            "episodes": list(places),
            "tied_rewards": [tied[episode] for episode in places],
            "scores": [data["scores"][place] for place in places.values()],
            "zero_advantage": [counted[place] is None for place in places.values()],
        }
    )


def _checked(data: Any, group_size: int) -> dict[str, Any]:
    """Atropos would skip such a group with a line in a log, or its API would lose the trainer's whole batch."""

    def refuse(reason: str) -> InputError:
        return InputError(f"The environment's subclass returned a group {reason}.")

    if not isinstance(data, Mapping) or any(data.get(name) is None for name in ("tokens", "masks", "scores")):
        raise refuse("that is not a dict with tokens, masks and scores")
    data = {**data, "group_overrides": data.get("group_overrides") or {}}
    size = data["group_overrides"].get("group_size", group_size)
    for name in ("tokens", *_COLUMNS):
        if data.get(name) is not None and len(data[name]) != size:
            raise refuse(f"with {len(data[name])} {name}, not {size}. Another size needs group_overrides['group_size']")
    for name in ("masks", "inference_logprobs"):
        if data.get(name) is not None and list(map(len, data[name])) != list(map(len, data["tokens"])):
            raise refuse(f"whose {name} are not as long as its tokens")
    if not all(isinstance(score, Real) and math.isfinite(score) for score in data["scores"]):
        raise refuse(f"whose scores are not all finite numbers: {data['scores']}")
    return data | {"scores": list(map(float, data["scores"]))}
