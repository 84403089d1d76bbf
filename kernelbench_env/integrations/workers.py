"""For trainers that play episodes in worker processes of their own, from rows that each hold their problem."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from kernelbench_env.errors import InputError
from kernelbench_env.integrations.grader import Grader, open_grader, read_config
from kernelbench_env.problem import Problem
from kernelbench_env.settings import EnvSettings
from kernelbench_env.system.tasks import SharedCalls

# These last as long as the process, since a trainer never says that it is done.
_graders = SharedCalls[Grader](16)
_open = contextlib.AsyncExitStack()


async def worker_grader(settings: Mapping[str, Any], key: str) -> Grader:
    """One for the process. `settings` holds `config` and any `env:` keys, and `key` is where the user sets `scorer`."""

    async def opened() -> Grader:
        require_shared(worker_settings(settings), key)
        return await _open.enter_async_context(open_grader(**settings))

    return await _graders.call(json.dumps(dict(settings), sort_keys=True, default=str), opened)


def worker_settings(settings: Mapping[str, Any]) -> EnvSettings:
    changes = dict(settings)
    return read_config(changes.pop("config", None), changes).env


def require_shared(settings: EnvSettings, key: str) -> None:
    if settings.scorer == "local":
        raise InputError(
            "Each of the trainer's workers would start a scorer of its own on the same devices. "
            f"Start one with `kernelbench-env scorer`, and set {key} to its URL."
        )


def read_problem(ground_truth: str) -> Problem:
    try:
        return Problem.model_validate_json(ground_truth)
    except ValidationError:
        raise InputError("The row does not hold a problem. Make the dataset with make_dataset.") from None
