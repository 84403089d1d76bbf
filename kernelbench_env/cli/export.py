"""`export`: turn a run into datasets, or into KernelBench's file layout."""

import logging
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kernelbench_env.cli.signals import stop_at_once_on_signals
from kernelbench_env.errors import InputError
from kernelbench_env.runs.export import Completer, Criteria, export_kernels, export_preferences, export_sft
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)

FORMATS = ("sft", "preference", "kernelbench")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument("--format", action="append", type=str.lower, choices=FORMATS, help="repeatable; default: all")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="default: export in RUN_DIR")
    parser.add_argument("--min-speedup", metavar="X", type=float, default=0.0, help="teach only faster kernels")
    parser.add_argument(
        "--min-own-speedup",
        metavar="X",
        type=float,
        help="the same, by their own kernels' speedup; default: those that the default reward pays at least half",
    )
    parser.add_argument("--held-out", action="store_true", help="put evaluation samples in the datasets too")
    parser.add_argument("--no-reasoning", action="store_true", help="drop the completions' reasoning")


async def run(args: Namespace, config: Config) -> int:
    stop_at_once_on_signals()
    for flag, least in (("--min-speedup", args.min_speedup), ("--min-own-speedup", args.min_own_speedup)):
        if not 0 <= (least or 0) < math.inf:
            raise InputError(f"{flag}: expected a number from 0 up")
    if not (args.run_dir / "samples.jsonl").is_file():
        raise InputError(f"{args.run_dir} has no samples.jsonl: it is not a run folder, or nothing was scored.")
    criteria = Criteria(args.min_speedup, args.held_out, not args.no_reasoning, args.min_own_speedup)
    completer = Completer(args.run_dir)
    out = args.out or args.run_dir / "export"
    good = f"{'' if args.held_out else 'training '}sample is correct with a speedup above {args.min_speedup:g}"
    if args.min_own_speedup is not None:
        good += f" and a measured own speedup above {args.min_own_speedup:g}"
    else:
        good += " and earns at least half of the default reward's credit (see --min-own-speedup)"

    counts = []
    for name in dict.fromkeys(args.format or FORMATS):
        path = out / f"{name}.jsonl"
        if name == "sft":
            count, lack = export_sft(args.run_dir, path, criteria, completer), f"no {good}"
        elif name == "preference":
            count, lack = export_preferences(args.run_dir, path, criteria, completer), f"no {good} and beats a sibling"
        else:
            path = out / "runs" / args.run_dir.resolve().name
            count, lack = export_kernels(args.run_dir, path, completer), "no sample is of a KernelBench problem"
        print(f"{name}: {count} in {path}" if count else f"{name}: nothing, since {lack}")
        counts.append(count)
    if completer.completed:
        logger.info("Answers that were given imports or definitions from their problem: %d.", len(completer.completed))
    if completer.dependent:
        logger.warning(
            "Answers that need their problem's names, and could not be completed: %d. No dataset teaches them.",
            len(completer.dependent),
        )
    if not any(counts):
        raise InputError("There is nothing to export. Evaluation samples count only with --held-out.")
    return 0
