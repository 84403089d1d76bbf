"""Turns a verdict into a reward: a sum of parts, each of which needs the one before it."""

from pydantic import BaseModel, ConfigDict, Field

from kernelbench_env.verdict import Status, Verdict

# A weight of zero would tie two ranks, and so would one that rounds away beside the others.
_MIN_WEIGHT = 1e-4
_MAX_WEIGHT = 100.0


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    attempt_weight: float = Field(
        0.02, ge=_MIN_WEIGHT, le=_MAX_WEIGHT, description="Reward for an attempt at a kernel, even one that fails."
    )
    compile_weight: float = Field(
        0.08,
        ge=_MIN_WEIGHT,
        le=_MAX_WEIGHT,
        description="Added when a kernel of the submission's own was built and launched.",
    )
    correctness_weight: float = Field(
        0.2, ge=_MIN_WEIGHT, le=_MAX_WEIGHT, description="Added when the submission is correct."
    )
    speedup_weight: float = Field(
        0.7,
        ge=_MIN_WEIGHT,
        le=_MAX_WEIGHT,
        description="The most that speed adds. A correct submission gets this times speedup / (1 + speedup).",
    )
    cheat_penalty: float = Field(
        0.5, ge=_MIN_WEIGHT, le=_MAX_WEIGHT, description="How far below zero tampering with the grading is put."
    )


def reward(verdict: Verdict, settings: RewardSettings) -> float | None:
    """From `-cheat_penalty` up to the sum of the weights. None for `unscored`, which is not the model's doing."""
    if verdict.status is Status.UNSCORED:
        return None
    if verdict.status is Status.CHEATED:
        return -settings.cheat_penalty
    if verdict.speedup is not None:
        # A logistic curve in log(speedup): steepest at the baseline, and no outlier swamps its group.
        speed = verdict.speedup / (1 + verdict.speedup)
        base = settings.attempt_weight + settings.compile_weight + settings.correctness_weight
        return base + settings.speedup_weight * speed
    if not _attempted(verdict):
        return 0.0
    if verdict.status is Status.COMPILE_ERROR or not verdict.launched:
        return settings.attempt_weight
    return settings.attempt_weight + settings.compile_weight


def _attempted(verdict: Verdict) -> bool:
    """Whether a failed submission may have held a real kernel. One that stopped early gets the benefit of the doubt."""
    if verdict.status is Status.WRONG:
        # With the right output this would have been `no_kernel`, and being wrong must not pay better.
        return verdict.launched and (verdict.own_work is None or verdict.own_work > 0)
    return verdict.status not in (Status.NO_CODE, Status.NO_KERNEL)
