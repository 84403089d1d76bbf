"""`compare`: the paired differences of two evaluations."""

import csv
import json
import logging
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.table import Column, Table

from kernelbench_env.cli.signals import stop_at_once_on_signals
from kernelbench_env.cli.terminal import show
from kernelbench_env.errors import InputError
from kernelbench_env.runs.comparison import Comparison, Difference, compare
from kernelbench_env.runs.metrics import figure
from kernelbench_env.runs.results import Results, read_results
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)

_HEADINGS = ("figure", "problems", "A", "B", "B - A", "95% interval", "p")
_LEAST_P = 0.001


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run folder, for its latest evaluation, or RUN_DIR@STEP for another")
    parser.add_argument("b", metavar="B", help="the run to compare with it")
    parser.add_argument("--format", choices=("text", "markdown", "csv", "latex", "json"), default="text")


async def run(args: Namespace, config: Config) -> int:
    stop_at_once_on_signals()
    a, b = _read(args.a), _read(args.b)
    comparison = compare(a, b)
    for letter, name, results in (("A", args.a, a), ("B", args.b, b)):
        logger.info("%s is %s, by %s: %d samples.", letter, name, results.description, len(results.samples))
    for warning in comparison.warnings:
        logger.warning("%s", warning)
    if not comparison.problems:
        raise InputError(f"{args.a} and {args.b} have scored samples of no problem in common.")

    if args.format == "json":
        print(json.dumps({"format": 1, "a": args.a, "b": args.b, **comparison.model_dump()}, indent=2))
    else:
        {"text": _text, "markdown": _markdown, "csv": _csv, "latex": _latex}[args.format](comparison)
    return 0


def _read(name: str) -> Results:
    name = os.path.expanduser(name)
    if (at_step := re.fullmatch(r"(.+)@([0-9]{1,9})", name)) and not os.path.isdir(name):
        return read_results(Path(at_step[1]), step=int(at_step[2]))
    return read_results(Path(name))


def _cells(row: Difference) -> list[str]:
    def signed(value: float) -> str:
        return "+" * (value > 0) + figure(value, 3)

    interval = "" if row.low is None or row.high is None else f"[{signed(row.low)}, {signed(row.high)}]"
    p = f"<{_LEAST_P}" if row.p_value < _LEAST_P else f"{row.p_value:.3f}"
    return [row.figure, str(row.problems), figure(row.a, 3), figure(row.b, 3), signed(row.difference), interval, p]


def _text(comparison: Comparison) -> None:
    numbers = (Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS[1:])
    table = Table(Column(_HEADINGS[0], overflow="fold"), *numbers, box=None, pad_edge=False, collapse_padding=True)
    for row in comparison.differences:
        table.add_row(*_cells(row))
    show(table)


def _markdown(comparison: Comparison) -> None:
    for cells in (_HEADINGS, ["---", *["---:"] * len(_HEADINGS[1:])], *map(_cells, comparison.differences)):
        print(f"| {' | '.join(cells)} |")


def _csv(comparison: Comparison) -> None:
    writer = csv.DictWriter(sys.stdout, list(Difference.model_fields), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row.model_dump() for row in comparison.differences)


def _latex(comparison: Comparison) -> None:
    """A `tabular` that needs no package."""
    escapes = str.maketrans({"_": r"\_", "%": r"\%", "-": "$-$", "+": "$+$", "<": "$<$"})
    lines = (
        " & ".join(cells).translate(escapes) + r" \\" for cells in (_HEADINGS, *map(_cells, comparison.differences))
    )
    heading, *rows = lines
    print(r"\begin{tabular}{lrrrrrr}", r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", sep="\n")
