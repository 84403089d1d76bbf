"""Reads a run folder without changing it.

The records are the whole state: the sampler and the curriculum are rebuilt from the outcomes, so there is no checkpoint
that could fall out of step with them.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.runs.metrics import Tally
from kernelbench_env.runs.records import Evaluation, Outcome, Sample, Stored
from kernelbench_env.system.resources import read_text
from kernelbench_env.verdict import DeviceInfo, Status

R = TypeVar("R", bound=Stored)

_OF_THE_HOST = ("scorer", "devices", "gpu_type", "max_devices", "build_workers", "cache_dir", "cache_gb")
GRADING_SETTINGS = tuple(key for key in ScoringSettings.model_fields if key not in _OF_THE_HOST)
"""Those that decide a verdict on a given device."""


class GroupLine(Stored):
    """What names a line of `groups.jsonl`."""

    rollout: str
    turn: int = 1
    extra: int = 0


@dataclass(frozen=True)
class RunState:
    command: str
    model: str
    tokenizer: str | None
    version: str | None
    device: str | None
    device_info: DeviceInfo | None
    language: str | None
    """As the scorer settled it, where the setting may be unset."""
    prompts_digest: str | None
    replay_digest: str | None
    problems: set[tuple[str, str]]
    """The id and digest of each that has samples. A held-out problem may share its id with another."""
    problem_sizes: dict[str, dict[str, int]]
    """By digest, of those that have training samples."""
    started: float
    settings: dict[str, Any]
    """The `env:` keys, with the reward under the name that its formula has now."""
    default_reward: str
    """The recipe that `reward: default` meant when the run began."""
    outcomes: list[Outcome]
    evaluations: list[Evaluation]
    tally: Tally
    """Of the training samples and the outcomes."""
    statuses: Counter[Status]
    """Of all samples, those of evaluations included."""
    samples: int
    unfinished: dict[str, int]
    """Files that end in a write that was cut short, each with the length in bytes to which resuming trims it."""

    @property
    def graded_under(self) -> dict[str, Any]:
        """The settings, with the language that the scorer settled on."""
        return self.settings | ({"language": self.language} if self.language else {})


def read_records(path: Path, model: type[R]) -> Iterator[tuple[R, int]]:
    """Each whole record, with the offset at which it ends. A missing file has none, and a torn last line is none."""
    if not path.is_file():
        return
    end = 0
    try:
        with path.open("rb", buffering=1 << 20) as lines:  # a line is longer than the default buffer
            for number, line in enumerate(lines, start=1):
                end += len(line)
                if not line.endswith(b"\n") or not line.strip():
                    continue
                try:
                    yield model.model_validate_json(line), end
                except ValidationError as invalid:
                    error = invalid.errors()[0]
                    reason = ": ".join([*map(str, error["loc"]), error["msg"]])
                    raise InputError(f"{path}, line {number}: the record is damaged ({reason})") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None


def load_state(run_dir: Path) -> RunState:
    """What a run would go on from. Raises InputError for damage; what a kill leaves behind is not damage."""
    run = _mapping(run_dir / "run.json", json.loads)
    if (
        run.get("format") != 1
        or not isinstance(run.get("command"), str)
        or not isinstance(run.get("time"), int | float)
    ):
        raise InputError(f"{run_dir / 'run.json'} does not describe a run in format 1.")
    settings = stored_settings(run_dir)
    default_reward = str(run.get("default_reward", "speedup"))
    if settings.get("reward") == "default":
        settings["reward"] = default_reward

    tally, statuses, ends = Tally(), Counter[Status](), {"samples.jsonl": 0}
    problems: set[tuple[str, str]] = set()
    sizes: dict[str, dict[str, int]] = {}
    for sample, end in read_records(run_dir / "samples.jsonl", Sample):
        problems.add((sample.problem, sample.problem_digest))
        statuses[sample.verdict.status] += 1
        ends["samples.jsonl"] = end
        if sample.phase == "train":
            tally.add_sample(sample)
            sizes[sample.problem_digest] = sample.problem_sizes

    evaluations = list(read_records(run_dir / "evaluations.jsonl", Evaluation))
    outcomes = list(read_records(run_dir / "outcomes.jsonl", Outcome))
    if run["command"] == "process":
        outcomes, ends["groups.jsonl"] = _agreed(run_dir, outcomes)
    ends["evaluations.jsonl"] = evaluations[-1][1] if evaluations else 0
    ends["outcomes.jsonl"] = outcomes[-1][1] if outcomes else 0
    for outcome, _ in outcomes:
        tally.add_outcome(outcome)

    device = run["device"] if isinstance(run.get("device"), dict) else {}
    try:
        device_info = DeviceInfo.model_validate(device)
    except ValidationError:
        device_info = None
    return RunState(
        command=run["command"],
        model=str(run.get("model", "")),
        tokenizer=run.get("tokenizer"),
        version=run.get("version"),
        device=device.get("name"),
        device_info=device_info,
        language=device.get("language"),
        prompts_digest=run.get("prompts_digest"),
        replay_digest=run.get("replay_digest"),
        problems=problems,
        problem_sizes=sizes,
        started=run["time"],
        settings=settings,
        default_reward=default_reward,
        outcomes=[outcome for outcome, _ in outcomes],
        evaluations=[evaluation for evaluation, _ in evaluations],
        tally=tally,
        statuses=statuses,
        samples=statuses.total(),
        unfinished={
            n: end for n, end in ends.items() if (run_dir / n).is_file() and (run_dir / n).stat().st_size > end
        },
    )


def stored_settings(run_dir: Path) -> dict[str, Any]:
    """The `env:` keys."""
    settings = _mapping(run_dir / "settings.yaml", yaml.safe_load).get("env")
    if not isinstance(settings, dict):
        raise InputError(f"{run_dir / 'settings.yaml'} has no `env:` section.")
    return settings


def _mapping(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        value = parse(read_text(path))
    except (ValueError, yaml.YAMLError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged: it does not hold keys and values.")
    return value


def _agreed(run_dir: Path, outcomes: list[tuple[Outcome, int]]) -> tuple[list[tuple[Outcome, int]], int]:
    """A group counts once it is in both files. Returns the outcomes up to there, and where that is in the groups."""
    groups = list(read_records(run_dir / "groups.jsonl", GroupLine))
    kept = [index for index, (outcome, _) in enumerate(outcomes) if not outcome.dropped]
    for number, (index, (group, _)) in enumerate(zip(kept, groups, strict=False), start=1):
        outcome = outcomes[index][0]
        if (outcome.rollout, outcome.turn) != (group.rollout, group.turn):
            raise InputError(f"{run_dir / 'groups.jsonl'}: group {number} is not the one that outcomes.jsonl lists.")
    both = min(len(kept), len(groups))
    # A rollout's groups are written together, so an interrupted write leaves no more than one rollout's unmatched.
    unmatched = {outcomes[index][0].rollout for index in kept[both:]} | {group.rollout for group, _ in groups[both:]}
    if len(unmatched) > 1:
        raise InputError(
            f"{run_dir} is damaged: groups.jsonl has {len(groups)} groups, and outcomes.jsonl lists {len(kept)}."
        )
    whole = list(takewhile(lambda line: line[0].rollout not in unmatched, outcomes))
    count = sum(not outcome.dropped for outcome, _ in whole)
    return whole, groups[count - 1][1] if count else 0
