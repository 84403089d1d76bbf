"""Atropos's own `env:` keys, with the bounds and defaults that they have here.

They are restated because Atropos checks no ranges, and importing it takes seconds. A test keeps the names in step.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from kernelbench_env.config import ANY_CASE
from kernelbench_env.settings.urls import checked_url


class AtroposSettings(BaseModel):
    group_size: int = Field(8, ge=1, description="Episodes per rollout, and so samples per group.")
    max_token_length: int = Field(
        8192, ge=1, description="The most new tokens per completion. Lowered to fit the trainer and the server."
    )
    tokenizer_name: str | None = Field(
        None, description="A Hub name or a folder; by default the model's. `bytes` is built in and fits no real model."
    )
    thinking_mode: bool = Field(False, description="Let the model think first, where its chat template has a switch.")
    custom_thinking_prompt: str | None = Field(None, description="A system prompt to add when `thinking_mode` is on.")
    reasoning_effort: Annotated[Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None, ANY_CASE] = Field(
        None, description="Passed on to chat APIs."
    )
    max_reasoning_tokens: int | None = Field(None, ge=1024, le=32000, description="Passed on to chat APIs.")
    total_steps: int = Field(
        -1,
        ge=-1,
        description="Trainer steps for `serve`, groups for `process`. -1 means the trainer's, or one per problem.",
    )
    ensure_scores_are_not_same: bool = Field(
        True, description="Drop groups whose rewards are all equal. `process` keeps them unless this is set."
    )
    include_messages: bool = Field(False, description="Add each conversation's text to its group.")

    rollout_server_url: str = Field("http://localhost:8000", description="The Atropos API.")
    batch_size: int = Field(-1, ge=-1, description="Sequences per batch. The trainer's value replaces it.")
    max_batches_offpolicy: int = Field(3, ge=1, description="The most batches that may wait for the trainer.")
    inference_weight: float = Field(1.0, gt=0, description="This environment's weight among those on one API.")
    min_batch_allocation: float | None = Field(
        None, ge=0, le=1, description="The least share of each batch that comes from this environment."
    )
    max_num_workers: int = Field(-1, ge=-1, description="Rollouts at a time. -1 means `max_num_workers_per_node` each.")
    max_num_workers_per_node: int = Field(8, ge=1, description="Rollouts at a time for each inference server.")
    worker_timeout: float | None = Field(
        None,
        description="Seconds before `serve` gives up on a rollout; -1 for never. By default, set from the deadlines.",
    )

    steps_per_eval: int = Field(100, ge=-1, description="Trainer steps between evaluations. 0 switches them off.")
    max_eval_workers: int = Field(16, ge=1, description="Problems evaluated at a time.")
    eval_handling: Literal["STOP_TRAIN", "LIMIT_TRAIN", "NONE"] = Field(
        "NONE",
        description="During an evaluation, `LIMIT_TRAIN` starts fewer rollouts, and `STOP_TRAIN` none.",
    )
    eval_limit_ratio: float = Field(0.5, ge=0, le=1, description="The share of workers that `LIMIT_TRAIN` keeps.")

    data_path_to_save_groups: Path | None = Field(None, description="A further file to append the groups to.")
    data_dir_to_save_evals: Path | None = Field(
        None, description="A further folder for the latest evaluation, as `metrics.json`."
    )
    use_wandb: bool = Field(False, description="Send metrics and sample rollouts to Weights & Biases too.")
    wandb_name: str = Field("kernelbench", min_length=1, description="This environment's name in wandb and the API.")
    num_rollouts_to_keep: int = Field(32, ge=0, description="The most sample rollouts in one wandb table.")
    num_rollouts_per_group_for_logging: int = Field(
        1, ge=-1, description="Sample rollouts taken from each group, best first. -1 takes all."
    )
    min_items_sent_before_logging: int = Field(2, description="Groups that `serve` sends between reports of metrics.")

    @field_validator("total_steps", "max_num_workers", "batch_size")
    @classmethod
    def _not_zero(cls, value: int) -> int:
        if value == 0:
            raise ValueError("expected a positive number, or -1")
        return value

    @field_validator("rollout_server_url")
    @classmethod
    def _url(cls, url: str) -> str:
        return checked_url(url)

    @field_validator("eval_handling", mode="before")
    @classmethod
    def _upper_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("wandb_name", mode="before")
    @classmethod
    def _named(cls, value: Any) -> Any:
        return "kernelbench" if value is None else value  # the API refuses an environment without a name
