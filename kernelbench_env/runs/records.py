"""The records in a run folder. A new field needs a default; any other change needs a new `format`.

A rollout is one draw of a problem, played as several episodes. A group is one turn of a rollout, and a sample is one
episode's part in it, so (rollout, turn, episode) names a sample.
"""

import time
from enum import StrEnum
from typing import Literal

from pydantic import Field

from kernelbench_env.verdict import Record, Verdict

Message = dict[str, str]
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


class Stored(Record):
    format: Literal[1] = 1
    time: float = Field(default_factory=time.time, description="When it was recorded, in Unix seconds.")


class Sample(Stored):
    """One completion, recorded as soon as it is scored."""

    rollout: str
    turn: int = 1
    episode: int
    phase: Phase = "train"
    step: int = Field(0, description="The trainer's step when the rollout began; 0 without a trainer.")
    problem: str
    problem_name: str = ""
    problem_digest: str = ""
    level: int | None = None
    messages: list[Message] = Field(default_factory=list, description="The prompt.")
    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_off: bool = False
    verdict: Verdict
    reward: float | None = Field(description="The verdict's own reward. What the trainer got is in the Outcome.")


class Outcome(Stored):
    """What became of one training group. It holds what cannot be known until the last sibling is scored."""

    rollout: str
    turn: int = 1
    problem: str
    dropped: DropCause | None = None
    episodes: list[int] = Field(default_factory=list, description="The samples that the next two lists describe.")
    scores: list[float] = Field(default_factory=list, description="The rewards as the trainer gets them.")
    zero_advantage: list[bool] = Field(default_factory=list)


class Evaluation(Stored):
    """One pass over the held-out problems. Shares are of the scored samples, and null when there are none."""

    step: int
    problems: int
    samples: int
    statuses: dict[str, int]
    left_out: dict[str, str] = Field(description="Held-out problems without samples, and why.")
    correctness: float | None
    fast_p: dict[str, float | None] = Field(description="By p: the share that is correct with a speedup above p.")
    mean_reward: float | None
    cut_off: float | None
