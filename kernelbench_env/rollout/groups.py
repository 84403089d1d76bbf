"""From scored samples to the group that a trainer gets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelbench_env.rollout.policy import Completion, Prompt
from kernelbench_env.runs.records import DropCause, Outcome, Sample
from kernelbench_env.settings import EnvSettings

# What Atropos trainers expect at the positions of the prompt.
_MASKED_TOKEN = -100
_MASKED_LOGPROB = 1.0


@dataclass(frozen=True)
class Attempt:
    """A sample with its tokens, which the stored record leaves out."""

    prompt: Prompt
    completion: Completion
    sample: Sample


@dataclass(frozen=True)
class Group:
    outcome: Outcome
    samples: Sequence[Sample] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """In the shape of Atropos's ScoredDataGroup. Empty if the group is dropped."""

    def dropped(self, cause: DropCause) -> "Group":
        return Group(self.outcome.model_copy(update={"dropped": cause}), self.samples)


def make_group(attempts: Sequence[Attempt], settings: EnvSettings, sequence_limit: int | None = None) -> Group:
    samples = [attempt.sample for attempt in attempts]
    first = samples[0]
    rewards = [None if settings.ignore_cut_off and sample.cut_off else sample.reward for sample in samples]
    counted = [reward for reward in rewards if reward is not None]
    if not counted:
        cause = DropCause.UNSCORED if all(sample.reward is None for sample in samples) else DropCause.CUT_OFF
        return Group(Outcome(rollout=first.rollout, turn=first.turn, problem=first.problem, dropped=cause), samples)

    # The mean leaves the siblings' baseline as it is, even in a trainer that ignores the override. It must be exact:
    # z-scoring would blow a rounding error up into a full advantage.
    mean = statistics.mean(counted)
    outcome = Outcome(
        rollout=first.rollout,
        turn=first.turn,
        problem=first.problem,
        episodes=[sample.episode for sample in samples],
        scores=[mean if reward is None else reward for reward in rewards],
        zero_advantage=[reward is None for reward in rewards],
    )
    if settings.ensure_scores_are_not_same and len(set(counted)) == 1:
        return Group(outcome, samples).dropped(DropCause.NO_SIGNAL)
    if sequence_limit and any(sample.prompt_tokens + sample.completion_tokens > sequence_limit for sample in samples):
        return Group(outcome, samples).dropped(DropCause.TOO_LONG)
    return Group(outcome, samples, _scored_data(attempts, outcome, settings))


def _scored_data(attempts: Sequence[Attempt], outcome: Outcome, settings: EnvSettings) -> dict[str, Any]:
    pairs = [(attempt.prompt, attempt.completion) for attempt in attempts]
    logprobs = [[_MASKED_LOGPROB] * len(p.tokens) + c.logprobs for p, c in pairs if c.logprobs is not None]
    conversations = [[*p.messages, {"role": "assistant", "content": c.text}] for p, c in pairs]
    return {
        "tokens": [p.tokens + c.tokens for p, c in pairs],
        "masks": [[_MASKED_TOKEN] * len(p.tokens) + c.tokens for p, c in pairs],
        "scores": outcome.scores,
        "inference_logprobs": logprobs if len(logprobs) == len(pairs) else None,
        "overrides": [{"set_advantage_to_zero": True} if zero else {} for zero in outcome.zero_advantage],
        "group_overrides": {},  # Atropos loses the group if this is None
        "generation_params": {"temperature": settings.temperature, "top_p": settings.top_p},
        "messages": conversations if settings.include_messages else None,
    }
