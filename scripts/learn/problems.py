"""The problems to learn: generated chains of two or three elementwise operators, which the teacher can answer."""

from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problems
from scripts.learn import teacher

MOST_STEPS = 3


def training() -> list[Problem]:
    """The environment drops those that have a held-out problem's operators."""
    return _easy("generated/cpu/0-39999:4")


def held_out(count: int) -> list[Problem]:
    """The first of a range of their own, each with another chain."""
    chains: dict[str, Problem] = {}
    for problem in _easy("generated/cpu/100000-119999:4"):
        chains.setdefault(problem.name, problem)
    return list(chains.values())[:count]


def _easy(selection: str) -> list[Problem]:
    return [problem for problem in load_problems(selection) if 0 < len(teacher.steps(problem)) <= MOST_STEPS]
