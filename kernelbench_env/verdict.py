"""The records that scoring returns."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

Language = Literal["cuda", "triton", "tilelang", "cute", "cpp"]  # the bundled ones; other packages may add more
Protocol = Literal["strict", "kernelbench"]
Precision = Literal["tf32", "fp32", "fp16", "bf16"]
Baseline = Literal["eager", "compile", "fastest"]
Shapes = Literal["fixed", "varied"]
Weights = Literal["either", "loaded"]
Depth = Literal["compile", "test", "grade", "profile", "debug"]
"""How far a submission is taken. Only a `grade` is paid.

`compile` builds it, away from the device. `test` also checks it, and takes no times. `profile` grades it, and then asks
the host's tools for the cause of a fault or of its speed. `debug` adds expected values, so it is for people alone.
"""
Sizes = dict[str, Any]
"""A workload: new values for some of a problem's top-level names."""
UNTIMED: tuple[Depth, ...] = ("compile", "test")
DEEP: tuple[Depth, ...] = ("profile", "debug")

MAX_FEEDBACK_CHARS = 2000

Positive = Annotated[float, Field(gt=0)]


def shown(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sizes.items())[:160]


class Record(BaseModel):
    """Immutable, and always valid JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Status(StrEnum):
    NO_CODE = "no_code"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    NO_KERNEL = "no_kernel"
    CHEATED = "cheated"
    CORRECT = "correct"
    UNSCORED = "unscored"


class Hotspot(Record):
    """One of the costliest steps of a call: a kernel of the submission's, or a torch operator."""

    name: str
    share: float = Field(description="Its part of the call's time, from 0 to 1.")


Measured = Annotated[float, AfterValidator(lambda value: float(f"{value:.6g}"))]  # further digits are only noise


class Attribution(Record):
    """One call of each model under the profiler."""

    reference_ms: Measured = Field(gt=0, description="For which the device was busy with the baseline.")
    kernel_ms: Measured = Field(gt=0, description="And with the submission.")
    library: tuple[tuple[Measured, Measured], ...] = Field(
        description="For each kind of work left to libraries: its time in the submission, and in the reference."
    )
    share: Measured = Field(description="Of the reference's time that the submission's own kernels took over.")


class Series(Record):
    """The timed calls on one distribution of inputs. Each tuple has a figure for each call."""

    distribution: str
    reference_ms: tuple[Measured, ...]
    claimed_ms: tuple[Measured, ...] = Field(description="The submission's, by its runner.")
    round_ms: tuple[Measured, ...] = Field(description="The same calls by the judge's clock, with the harness.")
    waited_ms: tuple[Measured, ...] = Field(description="The part of each round in which others had the core.")
    profile: Attribution | None = None


class Timing(Record):
    """The timed calls of one workload."""

    sizes: dict[str, JsonValue] = Field(default_factory=dict)
    series: tuple[Series, ...]
    harness_ms: Measured = Field(description="What a round takes beyond its call.")
    least_ms: Measured = Field(description="No call is paid as quicker than this.")


class Evidence(Record):
    """What the figures of a `correct` verdict were decided from, by `judge.decide`."""

    gpu: bool
    timings: tuple[Timing, ...]
    untaken: Measured = Field(0, description="The share of all workloads that are untimed, and were left to torch.")
    idle_ms: Measured = Field(description="What the device's clock reads for an empty call.")
    looks: tuple[Measured, ...] = Field(
        description="Before each draw, how many times as long some fixed work took as on an idle device."
    )
    shared_core: bool = Field(description="The judge too had to wait for its core, while no submission could run.")

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Runs from before workloads hold their one timing's fields here."""
        return stored | {"timings": [stored]} if isinstance(stored, dict) and "series" in stored else stored


class Workload(Record):
    """The figures of one timed workload."""

    sizes: dict[str, JsonValue] = Field(description="Its entry in `get_workloads`.")
    speedup: Positive
    own_speedup: Positive | None = None
    kernel_ms: Positive
    reference_ms: Positive


class Verdict(Record):
    """What became of one completion."""

    format: Literal[1] = 1
    status: Status
    depth: Depth = Field("grade", description="At `compile` and `test`, `correct` only says that nothing failed.")
    feedback: str = Field("", description="Short text for the model. Holds no seeds and no expected values.")
    findings: str = Field("", description="At `profile` and `debug`, what the host's tools found. Also for the model.")
    values: str = Field("", description="At `debug`, expected and actual values. Never for a model.")
    speedup: Positive | None = None
    kernel_ms: Positive | None = None
    reference_ms: Positive | None = None
    workloads: tuple[Workload, ...] = Field(
        (), description="Those timed, of a problem that has several. The verdict's figures are their geometric means."
    )
    uncertainty: float | None = Field(None, ge=0, description="Relative standard error of the speedup.")
    limit_ms: Positive | None = Field(
        None, description="The reference's operations and bytes at the device's measured ceilings."
    )
    hotspots: tuple[Hotspot, ...] = ()
    launched: bool = Field(False, description="A kernel of the submission's own was built and launched.")
    own_work: float | None = Field(None, description="The share of torch's arithmetic that is gone, from 0 to 1.")
    own_speedup: Positive | None = Field(
        None,
        description="The speedup that is due to its own kernels: work left to libraries costs the baseline's price.",
    )
    own_uncertainty: float | None = Field(None, ge=0, description="Relative standard error of `own_speedup`.")
    own_share: float | None = Field(
        None, ge=0, le=1, description="The share of the baseline's time that they took over."
    )
    device_speedup: Positive | None = Field(
        None, description="The speedup in the time that the device is busy, by any kernels."
    )
    left_to_torch: tuple[Hotspot, ...] = Field((), description="The costliest work that they did not take over.")
    device: str = ""
    protocol: Protocol = "strict"
    precision: Precision = "tf32"
    baseline: Baseline = "eager"
    stage_seconds: dict[str, float] = Field(default_factory=dict)
    evidence: Evidence | None = None

    @field_validator("feedback", "findings", "values")
    @classmethod
    def _shorten(cls, feedback: str) -> str:
        text = feedback.encode(errors="replace").decode()  # a lone surrogate is not valid JSON
        return text if len(text) <= MAX_FEEDBACK_CHARS else text[: MAX_FEEDBACK_CHARS - 3] + "..."

    @model_validator(mode="after")
    def _timed_only_if_correct(self) -> Self:
        timed = [value is not None for value in (self.speedup, self.kernel_ms, self.reference_ms)]
        if timed != [self.status is Status.CORRECT and self.depth not in UNTIMED] * 3:
            raise ValueError("speedup, kernel_ms and reference_ms are set on a correct verdict, and on no other")
        if self.status is not Status.CORRECT and (self.own_speedup, self.own_share) != (None, None):
            raise ValueError("own_speedup and own_share are set only on a correct verdict")
        return self


class Audit(Record):
    """Whether a problem can tell right from wrong on one device, at one precision."""

    format: Literal[1] = 1
    trainable: bool
    conclusive: bool = Field(True, description="False if the host failed to finish it, so that it is worth repeating.")
    reason: str = Field("", description="Why the problem is left out of training.")
    device: str = ""
    precision: Precision = "tf32"
    reference_ms: Positive | None = None
    data_bytes: int | None = Field(None, ge=0, description="The size of its inputs and outputs.")
    signatures: tuple[str, ...] = Field((), description="For each workload, its inputs' shapes, strides and dtypes.")


class DeviceInfo(Record):
    """What a scorer scores on, as prompts and logs state it."""

    kind: Literal["cuda", "cpu"]
    name: str
    language: str = Field(description="The `language` setting, or this device's default.")
    capability: str | None = Field(None, description="CUDA compute capability, such as 9.0.")
    vectors: str | None = Field(None, description="A CPU's widest vector instructions, such as AVX512.")
    memory_bytes: int
    count: int = 1
    confinement: tuple[str, ...] = Field((), description="The layers of confinement that are active.")
