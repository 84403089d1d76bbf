"""The `env:` keys."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from kernelbench_env.config import ANY_CASE, ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.problems import DEFAULT_DATASET, DEFAULT_PROBLEMS, Split, load_apart, load_problems, split_problems
from kernelbench_env.rewards import RewardSettings
from kernelbench_env.settings.atropos import AtroposSettings
from kernelbench_env.system.resources import require_writable


class EnvSettings(ScoringSettings, RewardSettings, AtroposSettings):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, frozen=False)

    problems: str = Field(
        DEFAULT_PROBLEMS,
        description="A list of levels and ids such as `1,2/1-40`, `all`, `starter`, `generated/0-9999`, "
        "`generated/llm/0-9999`, `definitions`, files and folders. A leading `-` excludes.",
    )
    dataset: str = Field(
        DEFAULT_DATASET,
        description="Where levels, ids, `all` and `definitions` are read: a Hub dataset, a checkout, or parquet or "
        "JSONL files. `NAME@REVISION` pins a Hub dataset, and `#COLUMN` at the end names the code's column.",
    )
    eval_fraction: float = Field(0.1, ge=0, le=1, description="The share of the problems held out for evaluation.")
    eval_problems: str | None = Field(
        None,
        description="The held-out problems, in place of `eval_fraction`. They and their near-duplicates are not "
        "trained on.",
    )
    eval_dataset: str | None = Field(None, description="Where `eval_problems` are read. By default `dataset`.")
    min_reference_ms: float = Field(
        0.1, ge=0, description="Training grows a corpus's rows until the reference takes this long. 0 switches it off."
    )
    seed: int = Field(0, description="Sets the order in which problems are drawn. The held-out split ignores it.")
    curriculum: bool = Field(False, description="Draw problems by how often their groups gave a signal.")
    curriculum_floor: float = Field(
        0.1, ge=0.001, le=1, description="How often a problem without signal is drawn, beside one that always has it."
    )
    max_turns: int = Field(1, ge=1, description="Turns per episode. Each later turn sees earlier kernels and feedback.")
    turn_credit: Annotated[Literal["discounted", "best"], ANY_CASE] = Field(
        "discounted",
        description="A turn gets the `discounted` sum of its own and later rewards, or the episode's `best`.",
    )
    turn_discount: float = Field(0.4, ge=0, le=1, description="What a reward is worth to the turn before it.")
    tools: bool = Field(False, description="Let the model call `compile`, `test` and `profile` before it answers.")
    max_tool_calls: int = Field(4, ge=1, description="With `tools`, the most calls before each answer.")
    tie_errors: float = Field(
        2.0, ge=0, description="Speeds within this many standard errors are tied in a group. 0 switches that off."
    )
    prompts: Path | None = Field(None, description="A folder of templates that replace the bundled prompts.")
    upstream_prompt: str | None = Field(
        None,
        min_length=1,
        description="Ask with KernelBench's own one-shot prompt, read from this checkout, or from the `installed` "
        "package.",
    )
    temperature: float = Field(1.0, gt=0, description="Sampling temperature for training.")
    top_p: float = Field(1.0, gt=0, le=1, description="Nucleus sampling. 1 switches it off.")
    top_k: int = Field(0, ge=-1, description="Sample from only this many of the likeliest tokens. 0 switches it off.")
    eval_temperature: float | None = Field(None, ge=0, description="For evaluation. By default `temperature`.")
    eval_samples: int | None = Field(None, ge=1, description="Episodes per held-out problem. By default a group.")
    ignore_cut_off: bool = Field(False, description="Give zero advantage to completions that ran out of tokens.")
    replay: str | None = Field(
        None,
        description="Answers to use in place of a server: a run folder, a JSONL file, a folder of KernelBench's kernel "
        "files, or `examples` for the bundled ones, which give way to `openai.base_url`.",
    )
    regrade: bool = Field(False, description="Grade a replayed run's answers again, even if its verdicts still hold.")
    run_dir: Path | None = Field(
        None, description="The run's folder; an existing run is resumed. By default a new one under `runs/`."
    )

    @property
    def eval_episodes(self) -> int:
        return self.eval_samples or self.group_size

    @property
    def replies_per_turn(self) -> int:
        return 1 + self.tools * self.max_tool_calls

    @property
    def tokens_per_turn(self) -> int:
        """The most that the model can write."""
        return self.replies_per_turn * self.max_token_length

    def temperature_of(self, phase: str) -> float:
        return self.temperature if phase != "eval" or self.eval_temperature is None else self.eval_temperature

    def split(self, training: bool = True) -> Split:
        """Reads the problems, which may take a download. Without `training`, that side may be left empty."""
        if self.eval_problems is None:
            return split_problems(load_problems(self.problems, self.dataset), self.eval_fraction)
        held_out = load_problems(self.eval_problems, self.eval_dataset or self.dataset)
        return load_apart(self.problems, self.dataset, held_out) if training else Split([], held_out)

    @field_validator("top_k")
    @classmethod
    def _off_as_in_vllm(cls, top_k: int) -> int:
        return max(0, top_k)

    @model_validator(mode="after")
    def _limit_is_measured(self) -> Self:
        if self.reward == "roofline" and not self.rules.uses_limits:
            raise ValueError("reward: roofline needs protocol: strict, which measures the device's limit")
        return self

    @model_validator(mode="after")
    def _held_out_is_selected(self) -> Self:
        if self.eval_dataset is not None and self.eval_problems is None:
            raise ValueError("eval_dataset needs eval_problems, such as `1,2,3` or `all`")
        return self

    @field_validator("problems", "eval_problems", mode="before")
    @classmethod
    def _joined(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("prompts", "run_dir", "data_path_to_save_groups", "data_dir_to_save_evals")
    @classmethod
    def _home(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path))

    def require_usable_paths(self) -> None:
        """A run first needs them after the scorer's slow start, and some of them hours later."""
        if self.prompts and not os.path.isdir(self.prompts):
            raise InputError(f"env.prompts: {self.prompts} does not exist, or is not a folder.")
        require_writable("env.run_dir", self.run_dir or Path("runs"))
        if self.data_dir_to_save_evals:
            require_writable("env.data_dir_to_save_evals", self.data_dir_to_save_evals)
        if self.data_path_to_save_groups:
            require_writable("env.data_path_to_save_groups", self.data_path_to_save_groups, folder=False)
