"""From the episodes of a rollout to a trainer's groups, one for each turn: their credit across turns, and tokens."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelbench_env.rollout.credit import credits, tied_rewards
from kernelbench_env.rollout.episode import Turn, joined
from kernelbench_env.runs.records import DropCause, Outcome, Sample
from kernelbench_env.runs.tool_calls import Message
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Status

# What Atropos trainers expect at the positions of the prompt, and of tools' results.
_MASKED_TOKEN = -100
_MASKED_LOGPROB = 1.0


@dataclass(frozen=True)
class Attempt:
    """A turn, which has the tokens, and its stored record."""

    turn: Turn
    sample: Sample


@dataclass(frozen=True)
class Group:
    outcome: Outcome
    samples: Sequence[Sample] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """In the shape of Atropos's ScoredDataGroup. Empty if the group is dropped."""
    rows: Sequence[Attempt] = ()
    """What each row of `data` was made from."""

    def dropped(self, cause: DropCause) -> "Group":
        return Group(self.outcome.model_copy(update={"dropped": cause}), self.samples)

    def vetted(self, settings: EnvSettings, sequence_limit: int | None) -> "Group":
        """Dropped if a trainer has no use for it. This comes last, since a subclass may still change the scores."""
        if self.data and settings.ensure_scores_are_not_same and len(set(counted_scores(self.data)) - {None}) < 2:
            return self.dropped(DropCause.NO_SIGNAL)
        if self.data and sequence_limit and max(map(len, self.data["tokens"])) > sequence_limit:
            return self.dropped(DropCause.TOO_LONG)
        return self


def counted_scores(data: dict[str, Any]) -> list[float | None]:
    """None for a sample that is left out of the gradient."""
    overrides = data.get("overrides") or [{}] * len(data["scores"])
    pairs = zip(data["scores"], overrides, strict=True)
    return [None if override.get("set_advantage_to_zero") else score for score, override in pairs]


async def make_groups(episodes: Sequence[Sequence[Attempt]], draw: int, settings: EnvSettings) -> list[Group]:
    turns = [[attempt for attempt in turn if attempt] for turn in itertools.zip_longest(*episodes)]
    tied = await tied_rewards([[attempt.turn for attempt in episode] for episode in episodes], settings)
    credited = credits(tied, settings)
    groups = []
    for turn, attempts in enumerate(turns):
        samples = [attempt.sample for attempt in attempts]
        rewards = [tied[sample.episode][turn] for sample in samples]
        # Honest work in another turn must not pay for a cheat.
        scores = [(tied if s.verdict.status is Status.CHEATED else credited)[s.episode][turn] for s in samples]
        outcome = Outcome(rollout=samples[0].rollout, turn=turn + 1, problem=samples[0].problem, draw=draw)
        groups.append(_group(attempts, outcome, rewards, scores, settings))
    return groups


def _group(
    attempts: Sequence[Attempt],
    outcome: Outcome,
    rewards: list[float | None],
    scores: list[float | None],
    settings: EnvSettings,
) -> Group:
    samples = [attempt.sample for attempt in attempts]
    counted = [score for score in scores if score is not None]
    if 2 * sum(sample.reward is None for sample in samples) > len(samples):
        return Group(outcome, samples).dropped(DropCause.UNSCORED)
    if not counted:
        return Group(outcome, samples).dropped(DropCause.CUT_OFF)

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

    # The API never batches some sizes of group, such as 3 of 4, so ended episodes' places are filled.
    missing = settings.group_size - len(attempts)
    filled = [*attempts, *[min(attempts, key=lambda a: a.sample.prompt_tokens + a.sample.completion_tokens)] * missing]
    data = _scored_data(filled, outcome.scores + [mean] * missing, outcome.zero_advantage + [True] * missing, settings)
    return Group(outcome, samples, data, filled)


def _scored_data(
    attempts: Sequence[Attempt], scores: list[float], zero_advantage: list[bool], settings: EnvSettings
) -> dict[str, Any]:
    turns = [attempt.turn for attempt in attempts]
    rows = [joined(turn.replies) for turn in turns]
    exact = all(reply.completion.logprobs is not None for turn in turns for reply in turn.replies)
    top_k = {"top_k": settings.top_k} if settings.top_k else {}
    return {
        "tokens": [tokens for tokens, _, _ in rows],
        "masks": [_masked(tokens, mask, _MASKED_TOKEN) for tokens, mask, _ in rows],
        "scores": scores,
        "inference_logprobs": [_masked(own, mask, _MASKED_LOGPROB) for _, mask, own in rows] if exact else None,
        "overrides": [{"set_advantage_to_zero": True} if zero else {} for zero in zero_advantage],
        "group_overrides": {},  # Atropos loses the group if this is None
        "generation_params": {"temperature": settings.temperature, "top_p": settings.top_p} | top_k,
        "messages": list(map(_conversation, turns)) if settings.include_messages else None,
    }


def _masked(values: Sequence[float], mask: Sequence[int], masked: float) -> list[float]:
    return [value if sampled else masked for value, sampled in zip(values, mask, strict=True)]


def _conversation(turn: Turn) -> list[Message]:
    steps = [message for step in turn.steps for message in step.messages()]
    return [*turn.prompt.messages, *steps, {"role": "assistant", "content": turn.completion.text}]
