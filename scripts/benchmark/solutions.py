"""Reading a folder of solutions, and printing results."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problem, load_problems
from kernelbench_env.system.resources import read_text
from kernelbench_env.verdict import Verdict

NAME = re.compile(r"level_(\d+)_problem_(\d+)")
CPU_KERNELS = Path(__file__).with_name("kernels")
AROUND_CPP = """from torch.utils.cpp_extension import load_inline

source = r'''
{source}'''
extension = load_inline("kernel", source, functions=["forward"], extra_cflags=["-O3"])

class ModelNew(Model):
    def forward(self, *inputs):
        return extension.forward(*inputs, *self.parameters())
"""


@dataclass(frozen=True)
class Solution:
    name: str
    problem: Problem
    code: str


def emit(**row: Any) -> None:
    print(json.dumps(row), flush=True)


def device_seconds(verdict: Verdict) -> float:
    return sum(seconds for stage, seconds in verdict.stage_seconds.items() if stage not in ("import", "build", "queue"))


def read_solutions(folder: Path, dataset: str) -> list[Solution]:
    """Files named as in KernelBench's `runs/`: `level_1_problem_19_sample_0_kernel.py`, with any prefix.

    A `problems` folder among them, laid out like a checkout of KernelBench, takes the place of `dataset`.
    """
    dataset = str(folder / "problems") if (folder / "problems").is_dir() else dataset
    files = sorted(folder.rglob("*.py"))
    ids = {path: "/".join(match.groups()) for path in files if (match := NAME.search(path.name))}
    if not ids:
        sys.exit("No file there is named like level_1_problem_19_sample_0_kernel.py")
    problems = {problem.id: problem for problem in load_problems(",".join(set(ids.values())), dataset)}
    return [Solution(str(path), problems[id], read_text(path)) for path, id in ids.items()]


def cpu_solutions() -> list[Solution]:
    """Each file's path is its problem's id. Its `forward` takes the inputs, and then the model's parameters."""
    ids = {str(path.relative_to(CPU_KERNELS).with_suffix("")): path for path in sorted(CPU_KERNELS.rglob("*.cpp"))}
    return [Solution(id, load_problem(id), AROUND_CPP.format(source=read_text(path))) for id, path in ids.items()]
