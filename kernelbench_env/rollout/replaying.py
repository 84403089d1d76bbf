"""What a replay takes over from its source: the settings that were not given, and the verdicts if they still hold."""

import logging
import os
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from kernelbench_env import __version__
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.inference.saved import Answer, Saved
from kernelbench_env.problem import Problem
from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.state import GRADING_SETTINGS, RunState, read_records, stored_settings
from kernelbench_env.runs.tool_calls import NOT_RUN
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Status, Verdict

logger = logging.getLogger(__name__)

_PLAYED_UNDER = ("problems", "dataset", "group_size", "eval_samples", "max_token_length", "tools", "max_tool_calls")
_HARDWARE = ("scorer", "devices", "gpu_type")


def adopt_settings(env: EnvSettings, saved: Saved) -> None:
    """Fills in what the user left out, so that by default every answer is played, and graded as it was.

    A replay that is resumed keeps the values that it began with.
    """
    turns = max(len(episode) for episodes in saved.episodes.values() for episode in episodes)
    found: dict[str, Any] = {"problems": ",".join(saved.episodes), "max_turns": turns}
    if calls := max(map(_calls_allowed, saved.answers)):
        found |= {"tools": True, "max_tool_calls": calls}
    if run := saved.run:
        before = run.graded_under
        found |= {key: before[key] for key in (*_PLAYED_UNDER, *GRADING_SETTINGS) if key in before}
        if saved.answers[0].phase == "eval" and before.get("eval_problems"):
            found["problems"] = before["eval_problems"]
            found["dataset"] = before.get("eval_dataset") or found.get("dataset", env.dataset)
        if env.length_penalty:  # in other tokens, it would be another penalty
            found["tokenizer_name"] = run.tokenizer
    if env.run_dir and _has_begun(env.run_dir):
        found = {key: value for key, value in stored_settings(env.run_dir).items() if key in found}
    adopted = {key: value for key, value in found.items() if key not in env.model_fields_set}
    try:
        checked = type(env).model_validate(dict(env) | adopted)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        reason = ": ".join([*map(str, error["loc"]), error["msg"].removeprefix("Value error, ")])
        raise InputError(f"The replay takes the settings that are not given from {env.replay}. {reason}") from None
    for key in adopted:
        setattr(env, key, getattr(checked, key))
    if turns > env.max_turns:
        logger.warning("The saved episodes have up to %d turns. Pass --env.max_turns %d to replay all.", turns, turns)


def _calls_allowed(answer: Answer) -> int:
    return sum(not call.result.startswith(NOT_RUN) for step in answer.steps for call in step.calls)


def _has_begun(run_dir: Path) -> bool:
    return os.path.isfile(run_dir / "run.json") and any(read_records(run_dir / "samples.jsonl", Sample))


def graded_on(env: EnvSettings, run: RunState) -> DeviceInfo | None:
    """The device of the run's verdicts, or None if they do not hold under these settings."""
    before = ScoringSettings().model_dump() | run.graded_under  # a run may be older than a setting
    keys = (*GRADING_SETTINGS, *(key for key in _HARDWARE if key in env.model_fields_set))
    if env.regrade:
        return None
    if run.version != __version__ or not run.device_info:
        logger.info("Grading the answers again, since release %s graded them.", run.version)
    elif changed := [f"env.{key}" for key in keys if before.get(key) != getattr(env, key)]:
        logger.info("Grading the answers again, under another %s.", ", ".join(changed))
    else:
        return run.device_info
    return None


class NoScorer:
    """Takes the scorer's place where the answers bring their verdicts, so that such a replay needs no device."""

    def __init__(self, device: DeviceInfo) -> None:
        self.device = device

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def score(self, problem: Problem, completion: str, depth: Depth = "grade") -> Verdict:
        return Verdict(status=Status.UNSCORED, feedback="The replayed run has no verdict. --env.regrade true gets one.")

    async def audit(self, problem: Problem) -> Audit:
        """A problem that has verdicts has passed its audit."""
        return Audit(trainable=True)

    def metrics(self) -> dict[str, float]:
        return {}

    def device_states(self) -> dict[str, str]:
        return {}
