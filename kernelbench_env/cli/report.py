"""`report`: write a run's report, or compare two runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kernelbench_env.cli.signals import stop_at_once_on_signals
from kernelbench_env.runs.report import write_comparison, write_report
from kernelbench_env.settings import Config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument("--compare", metavar="OTHER_RUN_DIR", type=Path, help="show a second run beside the first")
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: report.html or comparison.html in RUN_DIR")


async def run(args: Namespace, config: Config) -> int:
    stop_at_once_on_signals()
    if args.compare:
        print(write_comparison(args.run_dir, args.compare, args.out))
    else:
        print(write_report(args.run_dir, args.out))
    return 0
