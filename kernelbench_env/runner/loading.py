"""Importing a submission and building its models, in whichever of its processes."""

import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kernelbench_env.harness import models
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.messages import Blueprint, Failed
from kernelbench_env.submission import SUBMISSION_FILE


class Refused(Exception):
    def __init__(self, reply: Failed) -> None:
        self.reply = reply


class Imported(NamedTuple):
    module: types.ModuleType
    problem: dict[str, Any]  # its globals

    def build(self, device: Device, blueprint: Blueprint) -> tuple[Any, Callable[..., Any]]:
        """The submission's model, and what a call runs."""
        if not hasattr(self.module, "ModelNew"):
            raise Refused(Failed(status="no_code", message="The code does not define ModelNew at its top level."))
        model = device.construct(self.module.ModelNew, self.problem, blueprint.seed, blueprint.sizes)
        models.give_weights(model, device, self.problem, blueprint)
        return model, models.as_called(model, device, blueprint)


def import_submission(folder: Path, problem_source: str) -> Imported:
    """From a real file, which Triton needs, and with the problem's names in scope, as upstream has them."""
    path = folder / SUBMISSION_FILE
    try:
        code = compile(path.read_text(), path, "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        if isinstance(error, SyntaxError) and error.filename:
            raise
        reason = "it holds a NUL byte" if "\0" in path.read_text() else "it is nested too deeply, or too complex"
        raise Refused(Failed(status="compile_error", message=f"Python cannot compile the code: {reason}.")) from None
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    module.__file__ = str(path)
    # The problem keeps its own globals, so that a submission's `batch_size = 1` does not change the arguments.
    problem = vars(sys.modules.setdefault("problem", types.ModuleType("problem")))
    exec(compile(problem_source, "problem", "exec"), problem)
    vars(module).update({name: value for name, value in problem.items() if not name.startswith("__")})
    exec(code, vars(module))
    return Imported(module, problem)
