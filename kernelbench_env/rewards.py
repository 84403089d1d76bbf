"""Turns a verdict into a reward, by a built-in recipe or the user's own function."""

import functools
import importlib.util
import inspect
import math
import os
import pkgutil
import re
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status, Verdict

# A weight of zero would tie two ranks, and so would one that rounds away beside the others.
_MIN_WEIGHT = 1e-4
_MAX_WEIGHT = 100.0
_KEVIN_CORRECT = 0.3
# Kernels that make the problem 10% faster are paid in full, however small their part of it.
_FULL_CREDIT_SPEEDUP = 1.1
# Below half the reference's speed, doing all the work is worth less and less: a hopeless kernel is easy to write.
_USEFUL_SPEEDUP = 0.5


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    reward: str = Field(
        "default",
        description="The recipe: `default`, `speedup`, `kevin`, `roofline`, `fast_p`, "
        "or your own function, as `file.py:function` or `module:function`.",
    )
    partial_credit: bool = Field(
        True, description="Under `default`, `speedup` and `roofline`, pay for attempts that fail."
    )
    length_penalty: float = Field(
        0.0, ge=0, le=_MAX_WEIGHT, description="Taken off a completion of `max_token_length`, and in proportion below."
    )
    fast_p_threshold: float = Field(1.0, ge=0, description="The speedup that the `fast_p` recipe pays for beating.")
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
        description="The most that speed adds. A correct submission gets this times s / (1 + s), for its speedup s.",
    )
    cheat_penalty: float = Field(
        0.5, ge=_MIN_WEIGHT, le=_MAX_WEIGHT, description="How far below zero tampering with the grading is put."
    )

    @property
    def pays_own_work(self) -> bool:
        return self.reward in ("default", "roofline")

    @field_validator("reward")
    @classmethod
    def _recipe_name(cls, name: str) -> str:
        """Only the form is checked, since reading a run's stored settings must not import what they name."""
        name = name.strip()
        if name.lower() in RECIPES:
            return name.lower()
        if not re.fullmatch(r"(\w+(\.\w+)*[:.]|.+\.py:)\w+(\.\w+)*", name):
            raise ValueError(f"expected {', '.join(RECIPES)}, or a function such as my_rewards.py:shaped")
        return name


@dataclass(frozen=True)
class RewardContext:
    """The second argument of a reward function that asks for one."""

    problem: Problem
    completion: str
    """The model's whole reply, reasoning included."""
    turn: int = 1

    @functools.cached_property
    def code(self) -> str | None:
        """The Python that was scored, or None if the reply has none."""
        return extract_code(self.completion)


async def reward(
    verdict: Verdict, settings: RewardSettings, context: RewardContext, length_share: float = 0.0
) -> float | None:
    """None for `unscored`, which is not the model's doing. `length_share` is the part of the token limit used."""
    if verdict.status is Status.UNSCORED:
        return None
    own = own_function(settings.reward)
    earned = await own(verdict, context) if own else RECIPES[settings.reward](verdict, settings)
    return earned - settings.length_penalty * min(1, length_share)


@functools.cache
def own_function(name: str) -> Callable[[Verdict, RewardContext], Awaitable[float]] | None:
    """None for a built-in recipe. Raises InputError if it cannot be imported, so call it before the work begins."""
    if name in RECIPES:
        return None
    function = _imported(name)
    if not callable(function):
        raise InputError(f"env.reward: {name} is not a function.")
    call = _caller(name, function)

    async def checked(verdict: Verdict, context: RewardContext) -> float:
        try:
            value = call(verdict, context)
            value = await value if inspect.isawaitable(value) else value
        except Exception as error:
            raise InputError(f"env.reward: {name} raised {error!r} on a `{verdict.status}` verdict.") from error
        if not isinstance(value, Real) or not math.isfinite(value):  # one NaN loses the trainer's whole batch
            raise InputError(
                f"env.reward: {name} gave {value!r} for a `{verdict.status}` verdict, not a finite number."
            )
        return float(value)

    return checked


def _imported(name: str) -> Any:
    where, _, attribute = name.rpartition(":")
    path = Path(os.path.expanduser(where)).absolute()
    from_file = where.endswith(".py") and path.is_file()
    try:
        if from_file:
            where = f"_kernelbench_reward_{hash(path) & 0xFFFFFFFF:x}"
            spec = importlib.util.spec_from_file_location(where, path)
            assert spec and spec.loader
            sys.path.append(str(path.parent))  # for the modules beside it
            sys.modules[where] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[where])
        return pkgutil.resolve_name(f"{where}:{attribute}" if from_file else name)
    except Exception as error:  # importing runs the user's code
        if where.endswith(".py"):
            raise InputError(f"env.reward: there is no file {path}.") from None
        hint = "" if from_file else " Is its folder on $PYTHONPATH? A file can be named as file.py:function."
        raise InputError(f"env.reward: cannot import {name}: {error!r}.{hint}") from None


def _caller(name: str, function: Callable[..., Any]) -> Callable[[Verdict, RewardContext], Any]:
    """An optional parameter under any name but `context`, such as `cap=3`, keeps its default."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in callables have none
        return lambda verdict, context: function(verdict)

    def accepts(*arguments: object, **keywords: object) -> bool:
        try:
            return bool(signature.bind(*arguments, **keywords))
        except TypeError:
            return False

    if "context" in signature.parameters and accepts(None, context=None):
        return lambda verdict, context: function(verdict, context=context)
    if accepts(None):
        return lambda verdict, context: function(verdict)
    if accepts(None, None):
        return function
    raise InputError(f"env.reward: {name} must take (verdict) or (verdict, context), not {signature}.")


def paid_speedup(verdict: Verdict, settings: RewardSettings) -> float | None:
    """The figure that the recipe pays by. KernelBench's protocol measures no own speed, so there it is `speedup`."""
    return verdict.own_speedup if settings.pays_own_work and verdict.protocol == "strict" else verdict.speedup


def _default(verdict: Verdict, settings: RewardSettings) -> float:
    return _ladder(verdict, settings, _curve(paid_speedup(verdict, settings) or 0), credit_of(verdict))


def _speedup(verdict: Verdict, settings: RewardSettings) -> float:
    return _ladder(verdict, settings, _curve(verdict.speedup or 0))


def _roofline(verdict: Verdict, settings: RewardSettings) -> float:
    paid_ms = (verdict.kernel_ms or 1) * (verdict.speedup or 1) / (paid_speedup(verdict, settings) or 1)
    return _ladder(verdict, settings, min(1, (verdict.limit_ms or 0) / paid_ms), credit_of(verdict))


def _curve(speedup: float) -> float:
    """Logistic in log(speedup): steepest at the baseline, and no outlier swamps its group."""
    return speedup / (1 + speedup)


def credit_of(verdict: Verdict) -> float:
    """How much of the pay is due. It covers correctness too: a sure 0.3 would beat an attempt that usually fails."""
    if verdict.protocol != "strict":
        return 1.0
    speedup = verdict.own_speedup or 0  # work that was not shown to be its own may be torch's
    for_work = (verdict.own_share or 0) * math.sqrt(min(1, speedup / _USEFUL_SPEEDUP))
    for_gain = min(1, max(0, speedup - 1) / (_FULL_CREDIT_SPEEDUP - 1))
    return for_work + (1 - for_work) * for_gain


def _kevin(verdict: Verdict, settings: RewardSettings) -> float:
    return 0.0 if verdict.speedup is None else _KEVIN_CORRECT + verdict.speedup


def _fast_p(verdict: Verdict, settings: RewardSettings) -> float:
    return float((verdict.speedup or 0) > settings.fast_p_threshold)


RECIPES = {"default": _default, "speedup": _speedup, "kevin": _kevin, "roofline": _roofline, "fast_p": _fast_p}


def _ladder(verdict: Verdict, settings: RewardSettings, speed: float, credit: float = 1.0) -> float:
    """A sum of parts, each of which needs the one before it. `speed` and `credit` are from 0 to 1."""
    if verdict.status is Status.CHEATED:
        return -settings.cheat_penalty
    if verdict.status is Status.CORRECT:
        launching = settings.attempt_weight + settings.compile_weight
        whole = launching + settings.correctness_weight + settings.speedup_weight * speed
        # With no credit, it earns what a real attempt that fails does.
        return credit * whole + (1 - credit) * launching * settings.partial_credit
    if not settings.partial_credit or not _attempted(verdict):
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
