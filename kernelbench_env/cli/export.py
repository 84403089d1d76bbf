"""`export`: turn a run into datasets, KernelBench's file layout, or modules that hold its best kernels."""

import logging
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kernelbench_env.cli.signals import stop_at_once_on_signals
from kernelbench_env.cli.terminal import printable
from kernelbench_env.errors import InputError
from kernelbench_env.runs.export import Completer, Criteria, export_kernels, export_preferences, export_sft
from kernelbench_env.runs.modules import export_modules
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)

FORMATS = ("sft", "preference", "kernelbench")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument(
        "--format",
        action="append",
        type=str.lower,
        choices=(*FORMATS, "module"),
        help="repeatable; default: all but module, which grades kernels again and so needs a device",
    )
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
    formats = dict.fromkeys(args.format or FORMATS)
    if "module" not in formats:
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
    for name in formats:
        path = out / f"{name}.jsonl"
        if name == "sft":
            count, lack = export_sft(args.run_dir, path, criteria, completer), f"no {good}"
        elif name == "preference":
            count, lack = export_preferences(args.run_dir, path, criteria, completer), f"no {good} and beats a sibling"
        elif name == "module":
            path = out / "modules"
            count, lack = await _modules(args.run_dir, path, criteria, config), "no problem has a usable kernel"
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
        hint = " Evaluation samples count only with --held-out." * bool(formats.keys() - {"module"})
        raise InputError(f"There is nothing to export.{hint}")
    return 0


async def _modules(run_dir: Path, folder: Path, criteria: Criteria, config: Config) -> int:
    outcomes = await export_modules(run_dir, folder, criteria, config.env)
    for outcome in outcomes:
        print(printable(f"{outcome.problem}: {outcome.file or 'no module'}: {outcome.summary}"))
    return sum(outcome.file is not None for outcome in outcomes)
