"""Small problems and submissions for tests of the scorer. They share the known-good kernel's build."""

import textwrap
import uuid

from kernelbench_env.languages import BUNDLED
from kernelbench_env.problem import Problem

SQUARE = Problem(id="canary", name="canary", source=BUNDLED["cpp"].canary()[0])


def make_problem(forward, inputs="torch.rand(64, 64)", init="pass", arguments="x"):
    source = f"""import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, {arguments}):
        {forward}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""
    return Problem(id="made", name="made", source=source)


def square_solution(before="pass"):
    """Correct for SQUARE unless `before`, run at the start of each call, gets in the way. New to any scorer."""
    lines = textwrap.indent(before, " " * 8)
    return (
        BUNDLED["cpp"].canary()[1].replace("        return ext", f"{lines}\n        return ext") + f"# {uuid.uuid4()}\n"
    )
