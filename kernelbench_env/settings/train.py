"""The `train:` keys: what `train` starts beside the environment."""

import shlex
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator


class TrainSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    vllm_python: str | None = Field(None, description="The Python that has vLLM installed. By default this one.")
    sampling_gpus: int = Field(
        1, ge=1, description="GPUs for vLLM. The trainer takes one more, and the scorer the rest."
    )
    sequence_length: int = Field(16384, ge=2, description="The most tokens in a prompt and its completion.")
    learning_rate: float = Field(1e-5, gt=0, description="For the trainer's AdamW.")
    lora_rank: int = Field(16, ge=1, le=512, description="The rank of the adapter that is trained.")
    vllm_args: list[str] = Field(default_factory=list, description="Further flags for vLLM, which override ours.")
    trainer_args: list[str] = Field(default_factory=list, description="Likewise for Atropos's example trainer.")

    @field_validator("vllm_args", "trainer_args", mode="before")
    @classmethod
    def _as_a_shell_splits(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else list(map(str, value or ()))
