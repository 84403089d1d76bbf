"""Squares the groups that a subclass returns with those that were played, so that the records stay true.

A subclass may copy, rescore, reorder, drop or add groups and their rows. Rows are recognised by their tokens, so a
group needs no marker that a copy could lose.
"""

import math
import uuid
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
    for row in (row for group in played for row in group.rows):
        known.setdefault((*row.prompt.tokens, *row.completion.tokens), []).append(row)
    rows: list[Attempt | None] = []
    for tokens in data["tokens"]:
        equal = known.get(tuple(tokens), [])
        rows.append(equal.pop(0) if len(equal) > 1 else next(iter(equal), None))
    return rows


def reconciled(played: Sequence[Group], returned: Any, problem_id: str, group_size: int) -> list[Group]:
    """One Group for each that was played, then one for each that was added. `returned` is a group, a list or None."""
    listed = returned if isinstance(returned, list | tuple) else [returned]
    edited = [_checked(data, group_size) for data in listed if data is not None]
    offered = [group for group in played if group.data]
    claimed: dict[int, Group] = {}
    added: list[Group] = []
    rollout = played[0].outcome.rollout if played else uuid.uuid4().hex
    for place, data in enumerate(edited):
        rows = rows_of(data, offered)
        source = next((group for group in offered for row in rows if any(row is own for own in group.rows)), None)
        if not any(rows) and len(edited) == len(offered):  # every row was rewritten, so only its place tells
            source = offered[place]
            rows = list(source.rows) if len(source.rows) == len(rows) else rows
        if source and id(source) not in claimed:
            claimed[id(source)] = Group(_rescored(source, data, rows), source.samples, data)
        else:
            added.append(Group(Outcome(rollout=rollout, problem=problem_id, extra=len(added) + 1), (), data))
    own = [claimed.get(id(group)) or group.dropped(DropCause.FILTERED) if group.data else group for group in played]
    return own + added


def _rescored(source: Group, data: dict[str, Any], rows: Sequence[Attempt | None]) -> Outcome:
    tied = dict(zip(source.outcome.episodes, source.outcome.tied_rewards, strict=True))
    places: dict[int, int] = {}
    for place, row in enumerate(rows):
        if row and any(row is own for own in source.rows):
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
