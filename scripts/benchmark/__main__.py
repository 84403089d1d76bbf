"""The figures in docs/measurements.md. From a checkout: `python -m scripts.benchmark WORKLOAD --help`."""

import argparse
import asyncio
import importlib
import logging
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problems import DEFAULT_DATASET

WORKLOADS = (
    "rate",
    "repeat",
    "workloads",
    "own_speed",
    "mutants",
    "builds",
    "soak",
    "faults",
    "duplicates",
    "commands",
)


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--dataset", default=DEFAULT_DATASET)
    common.add_argument("--devices", default="auto")
    common.add_argument("--language", help="`triton` starts sooner where no solution needs nvcc")
    common.add_argument("--protocol", default="strict")
    common.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir)
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark", description=__doc__)
    choices = parser.add_subparsers(required=True, metavar="WORKLOAD")
    for name in WORKLOADS:
        module = importlib.import_module(f"{__package__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        choice = choices.add_parser(name, parents=[common], help=summary, description=module.__doc__)
        choice.set_defaults(run=module.run)
        module.add_arguments(choice)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kernelbench_env.engine").setLevel(logging.INFO)  # which says why a submission is graded again
    chosen = {name: getattr(arguments, name) for name in ("devices", "language", "protocol", "cache_dir")}
    asyncio.run(arguments.run(arguments, ScoringSettings(**chosen)))


if __name__ == "__main__":
    main()
