"""From the episodes of a rollout to the groups that a trainer gets, one for each turn."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelbench_env.rewards import reward
from kernelbench_env.rollout.credit import credits, tie_speeds
from kernelbench_env.rollout.policy import Completion, Prompt
from kernelbench_env.runs.records import DropCause, Outcome, Sample
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Status

# What Atropos trainers expect at the positions of the prompt.
_MASKED_TOKEN = -100
_MASKED_LOGPROB = 1.0


@dataclass(frozen=True)
class Attempt:
    """A sample with its tokens, which the stored record leaves out."""

    prompt: Prompt
    completion: Completion
    sample: Sample

    @property
    def length(self) -> int:
        return self.sample.prompt_tokens + self.sample.completion_tokens


@dataclass(frozen=True)
class Group:
    outcome: Outcome
    samples: Sequence[Sample] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """In the shape of Atropos's ScoredDataGroup. Empty if the group is dropped."""

    def dropped(self, cause: DropCause) -> "Group":
        return Group(self.outcome.model_copy(update={"dropped": cause}), self.samples)


def make_groups(
    episodes: Sequence[Sequence[Attempt]], draw: int, settings: EnvSettings, sequence_limit: int | None = None
) -> list[Group]:
    turns = [[attempt for attempt in turn if attempt] for turn in itertools.zip_longest(*episodes)]
    # An episode's best may come from any turn, so that credit compares speeds across turns too.
    compared = [list(itertools.chain(*turns))] if settings.turn_credit == "best" else turns
    tied: list[list[float | None]] = [[None] * len(episode) for episode in episodes]
    for attempts in compared:
        verdicts = tie_speeds([attempt.sample.verdict for attempt in attempts], settings.tie_errors)
        for sample, verdict in zip((attempt.sample for attempt in attempts), verdicts, strict=True):
            if not (settings.ignore_cut_off and sample.cut_off):
                share = sample.completion_tokens / settings.max_token_length
                tied[sample.episode][sample.turn - 1] = reward(verdict, settings, share)

    credited = credits(tied, settings)
    groups = []
    for turn, attempts in enumerate(turns):
        samples = [attempt.sample for attempt in attempts]
        rewards = [tied[sample.episode][turn] for sample in samples]
        # Honest work in another turn must not pay for a cheat.
        scores = [(tied if s.verdict.status is Status.CHEATED else credited)[s.episode][turn] for s in samples]
        outcome = Outcome(rollout=samples[0].rollout, turn=turn + 1, problem=samples[0].problem, draw=draw)
        groups.append(_group(attempts, outcome, rewards, scores, settings, sequence_limit))
    return groups


def _group(
    attempts: Sequence[Attempt],
    outcome: Outcome,
    rewards: list[float | None],
    scores: list[float | None],
    settings: EnvSettings,
    sequence_limit: int | None,
) -> Group:
    samples = [attempt.sample for attempt in attempts]
    counted = [score for score in scores if score is not None]
    if not counted:
        cause = DropCause.UNSCORED if all(sample.reward is None for sample in samples) else DropCause.CUT_OFF
        return Group(outcome, samples).dropped(cause)

    # The mean leaves the siblings' baseline as it is, even in a trainer that ignores the override. It must be exact:
    # z-scoring would blow a rounding error up into a full advantage.
    mean = statistics.mean(counted)
    outcome = outcome.model_copy(
        update={
            "episodes": [sample.episode for sample in samples],
            "tied_rewards": rewards,
            "scores": [mean if score is None else score for score in scores],
            "zero_advantage": [score is None for score in scores],
        }
    )
    if settings.ensure_scores_are_not_same and not outcome.signal:
        return Group(outcome, samples).dropped(DropCause.NO_SIGNAL)
    if sequence_limit and any(attempt.length > sequence_limit for attempt in attempts):
        return Group(outcome, samples).dropped(DropCause.TOO_LONG)

    # The API never batches some sizes of group, such as 3 of 4, so ended episodes' places are filled.
    missing = settings.group_size - len(attempts)
    filled = [*attempts, *[min(attempts, key=lambda attempt: attempt.length)] * missing]
    data = _scored_data(filled, outcome.scores + [mean] * missing, outcome.zero_advantage + [True] * missing, settings)
    return Group(outcome, samples, data)


def _scored_data(
    attempts: Sequence[Attempt], scores: list[float], zero_advantage: list[bool], settings: EnvSettings
) -> dict[str, Any]:
    pairs = [(attempt.prompt, attempt.completion) for attempt in attempts]
    logprobs = [[_MASKED_LOGPROB] * len(p.tokens) + c.logprobs for p, c in pairs if c.logprobs is not None]
    conversations = [[*p.messages, {"role": "assistant", "content": c.text}] for p, c in pairs]
    return {
        "tokens": [p.tokens + c.tokens for p, c in pairs],
        "masks": [[_MASKED_TOKEN] * len(p.tokens) + c.tokens for p, c in pairs],
        "scores": scores,
        "inference_logprobs": logprobs if len(logprobs) == len(pairs) else None,
        "overrides": [{"set_advantage_to_zero": True} if zero else {} for zero in zero_advantage],
        "group_overrides": {},  # Atropos loses the group if this is None
        "generation_params": {"temperature": settings.temperature, "top_p": settings.top_p},
        "messages": conversations if settings.include_messages else None,
    }
