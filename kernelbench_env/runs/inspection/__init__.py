"""Verifies a run folder and a trainer's checkpoint. Needs no GPU, and changes nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import model_validator

from kernelbench_env.errors import InputError
from kernelbench_env.runs.inspection.checkpoint import inspect_checkpoint
from kernelbench_env.runs.records import Evaluation, Outcome, Sample, Stored
from kernelbench_env.runs.state import GroupLine, RunState, load_state, read_records

__all__ = ["inspect_run"]


def inspect_run(run_dir: Path, checkpoint: Path | None = None) -> dict[str, Any]:
    """What was found, as JSON values. `ok` says that the list under `damage` is empty."""
    if not any((run_dir / name).exists() for name in ("run.json", "settings.yaml", "samples.jsonl")):
        raise InputError(f"{run_dir} is not a run folder: it has no run.json.")
    if checkpoint and not checkpoint.exists():
        raise InputError(f"The checkpoint {checkpoint} does not exist.")
    damage: list[str] = []
    found = inspect_records(run_dir, damage)
    if checkpoint:
        found["checkpoint"] = inspect_checkpoint(checkpoint, damage)
    return {"format": 1, "ok": not damage, "damage": list(dict.fromkeys(damage)), **found}


R = TypeVar("R", bound=Stored)


class _Group(GroupLine):
    tokens: list[list[int]]
    masks: list[list[int]]
    scores: list[float]
    inference_logprobs: list[list[float]] | None = None

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        shapes = {tuple(map(len, rows)) for rows in (self.tokens, self.masks, self.inference_logprobs or self.tokens)}
        if len(shapes) > 1 or len(self.scores) != len(self.tokens):
            raise ValueError("its tokens, masks, logprobs and scores do not line up")
        return self


def inspect_records(run_dir: Path, damage: list[str]) -> dict[str, Any]:
    """Appends to `damage`. A write that a kill cut short is not damage, since resuming trims it."""
    counts: dict[str, int] = {}
    unreadable = set()

    def read(name: str, model: type[R]) -> Iterator[R]:
        counts[name] = 0
        try:
            for record, _ in read_records(run_dir / name, model):
                counts[name] += 1
                yield record
        except InputError as error:
            unreadable.add(name)
            damage.append(str(error))

    # Outcomes first: in a run that is still going, their samples are already written.
    outcomes = list(read("outcomes.jsonl", Outcome))
    samples = {(sample.rollout, sample.turn, sample.episode) for sample in read("samples.jsonl", Sample)}
    groups = {(group.rollout, group.turn, group.extra) for group in read("groups.jsonl", _Group)}
    list(read("evaluations.jsonl", Evaluation))

    settled = {(outcome.rollout, outcome.turn, outcome.extra) for outcome in outcomes}
    for name, keys in (("samples.jsonl", samples), ("outcomes.jsonl", settled), ("groups.jsonl", groups)):
        if repeats := counts[name] - len(keys):
            damage.append(f"{run_dir / name} repeats {repeats} of its records.")
    listed = {(outcome.rollout, outcome.turn, episode) for outcome in outcomes for episode in outcome.episodes}
    if "samples.jsonl" not in unreadable and (lost := len(listed - samples)):
        damage.append(f"{run_dir / 'samples.jsonl'} lacks {lost} of the samples that outcomes.jsonl lists.")

    state = None
    try:
        state = load_state(run_dir)
    except InputError as error:
        damage.append(str(error))
    return {
        "records": counts,
        "resumable": state is not None,
        "unfinished_writes": sorted(state.unfinished) if state else [],
        "progress": state and _progress(state),
    }


def _progress(state: RunState) -> dict[str, Any]:
    return {
        "command": state.command,
        "samples": state.samples,
        "statuses": dict(state.statuses.most_common()),
        "groups_kept": state.tally.kept,
        "groups_dropped": dict(state.tally.dropped),
        "last_group_time": state.outcomes[-1].time if state.outcomes else None,
        "last_evaluated_step": state.evaluations[-1].step if state.evaluations else None,
    }
