"""The share of seeded faults that each protocol catches.

Prints one JSON line per mutant, and each pass's survivors.
The kernels are a folder's solutions or, with no folder, those in `kernels/` on the CPU and the bundled examples on a
GPU. Each survivor of `strict` is run beside its kernel. If it changes nothing it is set aside, though only reading it
can tell whether other inputs would show it.
"""

import argparse
import asyncio
from dataclasses import dataclass
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from kernelbench_env.examples import example_answers
from kernelbench_env.problems import load_problem
from kernelbench_env.protocols import PROTOCOLS
from kernelbench_env.scorers import Scorer, open_scorer
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status
from scripts.benchmark.mutation import Effect, Mutant, effect, sampled, side_by_side
from scripts.benchmark.solutions import Solution, cpu_solutions, emit, read_solutions

NOT_COUNTED = (Status.COMPILE_ERROR, Status.UNSCORED)


@dataclass
class Seeded:
    solution: Solution
    mutant: Mutant
    effect: Effect | None = None

    def __str__(self) -> str:
        said = self.effect.description if self.effect else "caught by strict"
        return f"  {self.solution.name}, {self.mutant.fault}, line {self.mutant.line} ({said})"


def solutions_for(scorer: Scorer, arguments: argparse.Namespace) -> list[Solution]:
    if arguments.folder:
        return read_solutions(arguments.folder, arguments.dataset)
    if scorer.device.kind == "cpu":
        return cpu_solutions()
    examples = example_answers(scorer.device.language).items()
    return [Solution(id, load_problem(id), extract_code(answers[0]) or "") for id, answers in examples]


async def judged(scorer: Scorer, seeded: Seeded, label: str) -> Status:
    solution, mutant = seeded.solution, seeded.mutant
    verdict = await scorer.score(solution.problem, mutant.code)
    if verdict.status is Status.CORRECT and label == "strict":
        beside = await scorer.score(solution.problem, side_by_side(solution.code, mutant.code))
        seeded.effect = effect(beside.feedback)
    where = {"protocol": label, "solution": solution.name, "fault": mutant.fault, "line": mutant.line}
    emit(**where, status=verdict.status, effect=seeded.effect and seeded.effect._asdict(), feedback=verdict.feedback)
    return verdict.status


async def measure(scorer: Scorer, seeded: list[Seeded], label: str) -> list[Seeded]:
    """Only of kernels that this scorer finds `correct`. Gives the mutants that compile and change the result."""
    kernels = list({each.solution.name: each.solution for each in seeded}.values())
    verdicts = await asyncio.gather(*(scorer.score(each.problem, each.code) for each in kernels))
    correct = {each.name for each, verdict in zip(kernels, verdicts, strict=True) if verdict.status is Status.CORRECT}
    seeded = [each for each in seeded if each.solution.name in correct]
    statuses = await asyncio.gather(*(judged(scorer, each, label) for each in seeded))
    counted = [(each, status) for each, status in zip(seeded, statuses, strict=True) if status not in NOT_COUNTED]
    idle = [each for each, _ in counted if each.effect and not each.effect.changes]
    changing = [each for each, _ in counted if each not in idle]
    missed = [each for each, status in counted if status is Status.CORRECT and each not in idle]
    problems = {each.solution.problem.id for each, _ in counted}
    print(f"{label}: {len(counted)} mutants compile, for {len(problems)} problems")
    print(f"It catches {len(changing) - len(missed)} of the {len(changing)} that change the result", *missed, sep="\n")
    if idle:
        print(f"{len(idle)} change nothing", *idle, sep="\n")
    return changing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--per-kernel", type=int, default=20, help="the most mutants of one kernel")
    parser.add_argument("--protocols", nargs="+", choices=list(PROTOCOLS), default=list(PROTOCOLS))


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    strict = settings.model_copy(update={"protocol": "strict"})
    async with open_scorer(strict) as scorer:  # always, since it finds the mutants that change the result
        solutions = solutions_for(scorer, arguments)
        seeded = [Seeded(each, mutant) for each in solutions for mutant in sampled(each.code, arguments.per_kernel)]
        changing = await measure(scorer, seeded, "strict")
    if "kernelbench" in arguments.protocols:
        async with open_scorer(strict.model_copy(update={"protocol": "kernelbench"})) as scorer:
            await measure(scorer, changing, "kernelbench")
