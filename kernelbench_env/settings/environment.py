"""The `env:` keys."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problems import DEFAULT_DATASET, DEFAULT_PROBLEMS
from kernelbench_env.rewards import RewardSettings
from kernelbench_env.settings.atropos import AtroposSettings


class EnvSettings(ScoringSettings, RewardSettings, AtroposSettings):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, frozen=False)

    problems: str = Field(
        DEFAULT_PROBLEMS,
        description="`starter`, a KernelBench selection such as `1,2` or `1/19,2/1-40`, or a problem file or folder.",
    )
    dataset: str = Field(
        DEFAULT_DATASET, description="Where selections are read: a Hub dataset, a checkout, or parquet or JSONL files."
    )
    eval_fraction: float = Field(0.1, ge=0, lt=1, description="The share of the problems held out for evaluation.")
    seed: int = Field(0, description="Sets the order in which problems are drawn. The held-out split ignores it.")
    prompts: Path | None = Field(None, description="A folder of templates that replace the bundled prompts.")
    temperature: float = Field(1.0, gt=0, description="Sampling temperature for training.")
    top_p: float = Field(1.0, gt=0, le=1, description="Nucleus sampling. 1 switches it off.")
    eval_temperature: float | None = Field(None, ge=0, description="For evaluation. By default `temperature`.")
    eval_samples: int | None = Field(None, ge=1, description="Completions per held-out problem. By default a group.")
    ignore_cut_off: bool = Field(False, description="Give zero advantage to completions that ran out of tokens.")
    replay: str | None = Field(
        None,
        description="A JSONL file of completions to use in place of a server, "
        "or `examples` for the bundled ones, which give way to `openai.base_url`.",
    )
    run_dir: Path | None = Field(None, description="The run's folder. By default a new one under `runs/`.")

    @field_validator("problems", mode="before")
    @classmethod
    def _joined(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("prompts", "run_dir", "data_path_to_save_groups", "data_dir_to_save_evals")
    @classmethod
    def _home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    def scoring(self) -> ScoringSettings:
        """Only the scorer's part: its workers unpickle this, and must not import what a subclass would."""
        return ScoringSettings(**{name: getattr(self, name) for name in ScoringSettings.model_fields})
