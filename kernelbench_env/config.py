"""The settings that decide how a submission is scored. The environment's settings extend these."""

import contextlib
import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

import platformdirs
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from kernelbench_env.protocols import PROTOCOLS, GradingProtocol
from kernelbench_env.verdict import Baseline, Language, Precision, Protocol, Shapes, Weights

LANGUAGE_ENTRY_POINTS = "kernelbench_env.languages"
ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class ScoringSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    scorer: str = Field(
        "local", description="Where submissions are scored: `local`, `modal`, `ray`, or the URL of a `scorer` service."
    )
    language: Annotated[str | None, ANY_CASE] = Field(
        None,
        description="What prompts ask for: `cuda` (the default on a GPU), `triton`, `tilelang`, `cute`, "
        "or `cpp` (the default on the CPU).",
    )
    devices: str = Field(
        "auto",
        description="`cpu`, a list such as `cuda:6,cuda:7`, or `auto`: every idle GPU, or the CPU if there is no GPU.",
    )
    gpu_type: str | None = Field(
        None,
        min_length=1,
        description="For `modal` and `ray`: the GPU model, such as `H100`. "
        "By default the one that was deployed, or the cluster's commonest.",
    )
    max_devices: int | None = Field(
        None,
        ge=1,
        description="For `modal` and `ray`: the most devices to score on. "
        "By default 16 on Modal, and all that are free on Ray.",
    )
    protocol: Annotated[Protocol, ANY_CASE] = Field(
        "strict", description="`strict`, or `kernelbench` for KernelBench's own rules."
    )
    precision: Annotated[Precision, ANY_CASE] = Field(
        "tf32", description="The reference's number format: `tf32`, `fp32`, `fp16` or `bf16`."
    )
    baseline: Annotated[Baseline, ANY_CASE] = Field(
        "eager", description="What a kernel is timed against: `eager`, `compile`, or the `fastest` of the two."
    )
    shapes: Annotated[Shapes, ANY_CASE] = Field(
        "fixed", description="`varied` also checks each kernel on hidden sizes, which are not timed."
    )
    gradients: bool = Field(False, description="A call is forward and backward, and the gradients are checked too.")
    weights: Annotated[Weights, ANY_CASE] = Field(
        "either",
        description="A submission gets its weights from the reference's seed or by `load_state_dict`. "
        "`loaded` allows only that, as a kernel for a real checkpoint needs.",
    )
    timed_calls: int = Field(
        6,
        ge=6,
        le=90,
        multiple_of=3,
        description="Of each model, for one verdict. More make a speedup more precise, and hold the device for longer.",
    )
    run_timeout: float = Field(
        60.0,
        gt=0,
        description="The most seconds a submission may run, queueing and builds left out. "
        "Each call also has a shorter deadline that scales with the reference's time.",
    )
    build_timeout: float = Field(
        300.0, gt=0, description="The most seconds a submission's builds may take, queueing left out."
    )
    build_workers: int | None = Field(
        None, ge=1, description="Builds at a time. By default, one per spare core, and per 3 GiB of memory."
    )
    cache_dir: Path = Field(
        default_factory=lambda: platformdirs.user_cache_path("kernelbench-env"),
        description="Builds, precompiled headers, audits and fetched models. By default, in the user's cache folder.",
    )
    cache_gb: float = Field(10.0, gt=0, description="The size past which the oldest cached builds are removed.")

    @field_validator("scorer")
    @classmethod
    def _back_end(cls, text: str) -> str:
        text = text.strip()
        if text.lower() in ("local", "modal", "ray"):
            return text.lower()
        with contextlib.suppress(ValueError):
            url = urlsplit(text)
            if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"[\s?#]", text):
                return text.rstrip("/")
        raise ValueError("expected local, modal, ray, or a URL such as http://localhost:8400, without a query")

    @field_validator("language")
    @classmethod
    def _installed(cls, name: str | None) -> str | None:
        if name is not None and name not in get_args(Language):
            known = [*get_args(Language), *sorted(entry_points(group=LANGUAGE_ENTRY_POINTS).names)]
            if name not in known:
                raise ValueError(f"expected one of {', '.join(known)}")
        return name

    @field_validator("devices", mode="before")
    @classmethod
    def _device_list(cls, value: Any) -> str:
        parts = value if isinstance(value, list | tuple) else str(value).split(",")
        names = [name for part in parts if (name := str(part).strip().lower())]
        if names in (["auto"], ["cpu"]):
            return names[0]
        names = ["cuda:0" if name == "cuda" else name for name in names]
        if not names or not all(re.fullmatch(r"cuda:(0|[1-9]\d*)", name) for name in names):
            raise ValueError("expected auto, cpu, or a list such as cuda:6,cuda:7")
        if len(set(names)) < len(names):
            raise ValueError("a device is listed twice")
        return ",".join(names)

    @field_validator("cache_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return Path(os.path.expanduser(path)).absolute()

    @property
    def rules(self) -> GradingProtocol:
        return PROTOCOLS[self.protocol]

    def scoring(self) -> "ScoringSettings":
        """Only these fields: workers unpickle them, and must not import what a subclass would."""
        return ScoringSettings(**{name: getattr(self, name) for name in ScoringSettings.model_fields})
