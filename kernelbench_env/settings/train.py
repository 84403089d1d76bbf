"""The `train:` keys: what `train` starts beside the environment."""

import re
import shlex
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

_EXPECTED = "expected flags as on a command line, such as `--name value --switch`, or a list of them"
# With one of these changed in a single program, another would wait for ever.
_AGREED = {
    "--port": "openai.base_url",
    "--vllm-port": "openai.base_url",
    "--atropos-url": "env.rollout_server_url",
    "--training-steps": "env.total_steps",
    "--samples-per-step": "env.batch_size",
}


class TrainSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    vllm_python: str | None = Field(None, description="The Python that has vLLM installed. By default this one.")
    sampling_gpus: int = Field(
        1, ge=1, description="GPUs for vLLM. The trainer takes one more, and the scorer the rest."
    )
    sequence_length: int = Field(16384, ge=2, description="The most tokens in a prompt and its completion.")
    learning_rate: float = Field(1e-5, gt=0, description="For the trainer's AdamW.")
    lora_rank: int = Field(16, ge=1, le=512, description="The rank of the adapter that is trained.")
    vllm_args: list[str] = Field(
        default_factory=list, description="Further flags for vLLM, as text or a list. They override ours."
    )
    trainer_args: list[str] = Field(default_factory=list, description="Likewise for the trainer.")

    @field_validator("vllm_args", "trainer_args", mode="before")
    @classmethod
    def _as_words(cls, value: Any) -> Any:
        """Text is split as a shell would. In a list only `--flag value` is, so that a lone value may hold spaces."""
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        words: list[str] = []
        for item in items:
            if not isinstance(item, str | int | float):
                raise ValueError(_EXPECTED)
            text = str(item)
            words += shlex.split(text) if item is value or re.match(r"-[\w.-]+\s", text) else [text]
        if words and not words[0].startswith("-"):
            raise ValueError(_EXPECTED)
        return words

    @field_validator("vllm_args", "trainer_args")
    @classmethod
    def _leave_what_is_agreed(cls, words: list[str]) -> list[str]:
        for flag in (word.partition("=")[0] for word in words if re.match(r"--\w", word)):
            for agreed, setting in _AGREED.items():
                if agreed.startswith(flag):  # argparse takes abbreviations
                    raise ValueError(f"the other programs would not hear of {agreed}, so set {setting}")
        return words
