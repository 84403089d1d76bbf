"""The records in a run folder. A new field needs a default; any other change needs a new `format`.

A rollout is one draw of a problem, played as several episodes. A group is one turn of a rollout, and a sample is one
episode's part in it, so (rollout, turn, episode) names a sample.
"""

import time
from enum import StrEnum
from typing import Literal

from pydantic import Field

from kernelbench_env.runs.tool_calls import Message, Step
from kernelbench_env.verdict import Record, Verdict

Phase = Literal["train", "eval"]


class DropCause(StrEnum):
    NO_SIGNAL = "no_signal"
    UNSCORED = "unscored"
    CUT_OFF = "cut_off"
    TOO_LONG = "too_long"
    SERVER_ERROR = "server_error"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    SEND_FAILED = "send_failed"
    SURPLUS = "surplus"
    FILTERED = "filtered"


class Stored(Record):
    format: Literal[1] = 1
    time: float = Field(default_factory=time.time, description="When it was recorded, in Unix seconds.")


class Sample(Stored):
    """One completion, recorded as soon as it is scored."""

    rollout: str
    turn: int = 1
    episode: int
    episodes: int | None = Field(None, description="How many its rollout has.")
    phase: Phase = "train"
    step: int = Field(0, description="The trainer's step when the rollout began; 0 without a trainer.")
    model: str | None = Field(None, description="The model or LoRA adapter that answered, by the server's name for it.")
    problem: str
    problem_name: str = ""
    problem_digest: str = ""
    problem_sizes: dict[str, int] = Field(
        default_factory=dict, description="Where it was grown: the new numbers, by LINE:COLUMN in the digest's source."
    )
    level: int | None = None
    messages: list[Message] = Field(default_factory=list, description="The prompt.")
    tools: bool = Field(False, description="The prompt offered them.")
    steps: list[Step] = Field(default_factory=list, description="The replies that called tools, before the answer.")
    text: str
    file: str | None = Field(None, description="The name of the kernel file that a replay read it from.")
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_off: bool = False
    final: bool = Field(True, description="Its episode ends here: the turns or the context have run out.")
    verdict: Verdict
    reward: float | None = Field(description="The verdict's own reward. What the trainer got is in the Outcome.")


class Outcome(Stored):
    """What became of one training group. It holds what cannot be known until the last sibling is scored."""

    rollout: str
    turn: int = 1
    problem: str
    draw: int = Field(0, description="Which of the problem's rollouts in this run it belongs to, from 0.")
    extra: int = Field(0, description="From 1, for the groups that a subclass added beside the rollout's own.")
    dropped: DropCause | None = None
    episodes: list[int] = Field(default_factory=list, description="The samples that the lists below describe.")
    tied_rewards: list[float | None] = Field(
        default_factory=list, description="Each sample's reward once speeds within the timing noise are tied."
    )
    scores: list[float] = Field(
        default_factory=list, description="What the trainer gets: the tied rewards, with credit for other turns."
    )
    zero_advantage: list[bool] = Field(default_factory=list)

    @property
    def signal(self) -> bool | None:
        """Whether some sample has an advantage over another. None if no rewards were settled."""
        counted = {score for score, zero in zip(self.scores, self.zero_advantage, strict=False) if not zero}
        return len(counted) > 1 if counted else None


class Estimate(Record):
    """A figure with its 95% bootstrap interval over problems, which takes at least two of them."""

    value: float
    low: float | None = None
    high: float | None = None


class Evaluation(Stored):
    """One pass over the held-out problems. Shares are of the scored samples, and null when there are none."""

    step: int
    model: str | None = Field(None, description="The model or LoRA adapter that was evaluated.")
    problems: int
    samples: int
    statuses: dict[str, int]
    left_out: dict[str, str] = Field(description="Held-out problems without samples, and why.")
    unfinished: list[str] = Field(default_factory=list, description="Those of them that a passing fault left out.")
    correctness: float | None
    fast_p: dict[str, float | None] = Field(description="By p: the share that is correct with a speedup above p.")
    mean_reward: float | None
    cut_off: float | None
    metrics: dict[str, Estimate] = Field(default_factory=dict, description="Every figure, over all levels.")
    by_level: dict[str, dict[str, Estimate]] = Field(default_factory=dict)
    by_turn: dict[str, dict[str, Estimate]] = Field(default_factory=dict, description="Empty for single turns.")
