"""`inspect`: verify a run folder, and a trainer's checkpoint."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kernelbench_env.cli.signals import stop_at_once_on_signals
from kernelbench_env.runs.inspection import inspect_run
from kernelbench_env.settings import Config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument("--checkpoint", metavar="PATH", type=Path, help="a trainer's checkpoint: a folder or one file")


async def run(args: Namespace, config: Config) -> int:
    stop_at_once_on_signals()
    found = inspect_run(args.run_dir, args.checkpoint)
    print(json.dumps(found, indent=2))
    return 0 if found["ok"] else 1
