"""What a client and a remote scorer say to each other, as JSON, and how the remote side answers.

A request names its version and rules, so that a scorer restarted with others refuses it rather than grade it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from kernelbench_env import __version__
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import Scorer
from kernelbench_env.verdict import (
    Audit,
    Baseline,
    Depth,
    DeviceInfo,
    Precision,
    Protocol,
    Record,
    Shapes,
    Verdict,
    Weights,
)


class Mismatch(InputError):
    """The two sides differ in version or in rules."""


class Rules(Record):
    """The settings that change what a verdict means. None accepts the other side's."""

    model_config = ConfigDict(extra="forbid")

    protocol: Protocol | None = None
    precision: Precision | None = None
    baseline: Baseline | None = None
    language: str | None = None
    shapes: Shapes | None = None
    gradients: bool | None = None
    weights: Weights | None = None
    timed_calls: int | None = None  # at least: more only make a verdict more precise

    @classmethod
    def of(cls, settings: ScoringSettings) -> Self:
        return cls(**settings.model_dump(include=set(cls.model_fields)))

    def require(self, offered: "Rules") -> None:
        theirs = vars(offered) | {"timed_calls": min(offered.timed_calls or 0, self.timed_calls or 0)}
        if differing := {key: ours for key, ours in vars(self).items() if ours not in (None, theirs[key])}:
            raise Mismatch(
                f"The scorer grades with {', '.join(f'{key} {theirs[key]}' for key in differing)}, but the client "
                f"asks for {', '.join(f'{key} {ours}' for key, ours in differing.items())}. They must agree."
            )


class Request(Record):
    """Score the completion. Without one, audit the problem. Without either, only report."""

    model_config = ConfigDict(extra="forbid")

    version: str = __version__
    rules: Rules = Rules()
    problem: Problem | None = None
    completion: str | None = None
    depth: Depth = "grade"


class Reply(Record):
    """The result, if one was asked for, and the state of the scorer that gave it."""

    version: str = __version__
    verdict: Verdict | None = None
    audit: Audit | None = None
    rules: Rules
    run_timeout: float
    build_timeout: float
    device: DeviceInfo
    states: dict[str, str]
    metrics: dict[str, float]


class _Versioned(BaseModel):
    version: str = __version__


def read_request(data: bytes | str) -> Request:
    try:
        # The version first, since another version's fields may not be ours.
        require_version(client=_Versioned.model_validate_json(data).version, scorer=__version__)
        return Request.model_validate_json(data)
    except ValidationError as invalid:
        raise not_valid(invalid.errors()) from None


def not_valid(errors: Sequence[Mapping[str, Any]]) -> InputError:
    """From pydantic's errors, without the input that they quote, which need not be fit for JSON."""
    faults = (f"{'.'.join(map(str, error['loc']))[:100] or 'body'}: {error['msg']}" for error in errors[:5])
    return InputError(f"The request is not valid. {'; '.join(faults)}")


def read_reply(data: bytes | str) -> Reply:
    try:
        require_version(client=__version__, scorer=_Versioned.model_validate_json(data).version)
        return Reply.model_validate_json(data)
    except ValidationError:
        raise InputError("scorer: what answered is not a kernelbench-env scorer.") from None


def require_version(client: str, scorer: str) -> None:
    if client != scorer:
        raise Mismatch(
            f"The scorer runs kernelbench-env {scorer[:40]} and the client {client[:40]}. Use one version on both."
        )


async def answer(scorer: Scorer, settings: ScoringSettings, request: Request) -> Reply:
    """`settings` are those that the scorer was opened with."""
    rules = Rules.of(settings).model_copy(update={"language": scorer.device.language})
    request.rules.require(rules)
    verdict = audit = None
    if request.problem and request.completion is not None:
        verdict = await scorer.score(request.problem, request.completion, request.depth)
    elif request.problem:
        audit = await scorer.audit(request.problem)
    return Reply(
        verdict=verdict,
        audit=audit,
        rules=rules,
        run_timeout=settings.run_timeout,
        build_timeout=settings.build_timeout,
        device=scorer.device,
        states=scorer.device_states(),
        metrics=scorer.metrics(),
    )
