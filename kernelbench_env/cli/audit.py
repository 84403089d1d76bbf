"""`audit`: measure which problems are fit to train on."""

import json
from argparse import ArgumentParser, Namespace

from rich.table import Column, Table
from rich.text import Text

from kernelbench_env import scorers
from kernelbench_env.cli.terminal import printable, progress_bar, show
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problems
from kernelbench_env.rollout.growth import Growth
from kernelbench_env.settings import Config
from kernelbench_env.sizes import resized
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import Audit


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON line per problem, in order")


async def run(args: Namespace, config: Config) -> int:
    problems = load_problems(config.env.problems, config.env.dataset)
    async with scorers.open_scorer(config.env.scoring()) as scorer:
        growth = Growth(scorer, config.env)
        with progress_bar("Auditing", len(problems)) as advance:

            async def audit(problem: Problem) -> Audit:
                result = await scorer.audit(resized(problem, await growth.sizes(problem)))
                advance()
                return result

            audits = await run_all(audit(problem) for problem in problems)

    if args.json:
        for problem, result in zip(problems, audits, strict=True):
            print(json.dumps({"problem": problem.id, "name": problem.name, **result.model_dump(mode="json")}))
    else:
        _show(problems, audits)
    if unfinished := [problem.id for problem, result in zip(problems, audits, strict=True) if not result.conclusive]:
        raise HostError(f"This host could not finish the audit of {', '.join(unfinished)}. Run it again.")
    return 0


def _show(problems: list[Problem], audits: list[Audit]) -> None:
    table = Table("problem", "trainable", Column("reference ms", justify="right"), Column("reason", overflow="fold"))
    for problem, result in zip(problems, audits, strict=True):
        milliseconds = f"{result.reference_ms:.3g}" if result.reference_ms else ""
        cells = (
            problem.id,
            "yes" if result.trainable else "no" if result.conclusive else "?",
            milliseconds,
            result.reason,
        )
        table.add_row(*(Text(printable(cell)) for cell in cells))
    show(table)
    print(f"{sum(result.trainable for result in audits)} of {len(audits)} are trainable on {audits[0].device}.")
