"""A program that traces `problem.py` and `solution.py`, in the working directory, into `trace.json`."""

import importlib
import os
import sys
import types
from pathlib import Path
from typing import Any

import torch

from kernelbench_env.harness.device import init_arguments

CALLS = 3


def main(precision: str) -> None:
    problem = importlib.import_module("problem")
    # As when it was graded, the solution has the problem's names in scope.
    solution = sys.modules["solution"] = types.ModuleType("solution")
    vars(solution).update({name: value for name, value in vars(problem).items() if not name.startswith("__")})
    solution.__file__ = os.path.abspath("solution.py")
    exec(compile(Path(solution.__file__).read_text(), solution.__file__, "exec"), vars(solution))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"

    def placed(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    inputs = list(map(placed, problem.get_inputs()))
    kinds = {"reference": problem.Model, "solution": solution.ModelNew}
    arguments, keywords = init_arguments(vars(problem))
    models = {name: kind(*arguments, **keywords).to(device, dtype) for name, kind in kinds.items()}

    def call_each() -> None:
        for name, model in models.items():
            with torch.no_grad(), torch.profiler.record_function(name):
                model(*inputs)
                if device == "cuda":
                    torch.cuda.synchronize()

    call_each()  # compiles and warms up
    with torch.profiler.profile() as profile:
        for _ in range(CALLS):
            call_each()
    profile.export_chrome_trace("trace.json")


if __name__ == "__main__":
    main(sys.argv[1])
