"""Real solutions' builds by the fast path, and a sample of them by torch's stock build.

Needs no GPU. The solutions are read, never run: their `load_inline` calls are found in the syntax tree.
"""

import argparse
import ast
import asyncio
import hashlib
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kernelbench_env.compiler.builder import Builder, BuildFailure, Built
from kernelbench_env.compiler.request import BuildRequest, inline_request
from kernelbench_env.config import ScoringSettings


@dataclass
class Attempt:
    built: bool
    fast: bool
    cpu_seconds: float
    message: str


@dataclass
class Case:
    file: Path
    request: BuildRequest
    ours: Attempt | None = None
    stock: Attempt | None = None


def value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """Literals, names bound to them, and their sums and f-strings. Anything else raises ValueError or KeyError."""
    match node:
        case ast.Name(id=name):
            return names[name]
        case ast.List(elts=items):
            return [value_of(item, names) for item in items]
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return value_of(left, names) + value_of(right, names)
        case ast.JoinedStr(values=parts):
            return "".join(str(value_of(part, names)) for part in parts)
        case ast.FormattedValue(value=value, conversion=-1, format_spec=None):
            return value_of(value, names)
    return ast.literal_eval(node)


def requests_in(source: str) -> Iterator[BuildRequest]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    names: dict[str, Any] = {}
    steps = [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.Call)]
    for node in sorted(steps, key=lambda node: (node.lineno, node.col_offset)):
        try:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    known = dict(names)
                    names.pop(name, None)  # an old value must not stand in for one that cannot be read
                    names[name] = value_of(value, known)
                case ast.Call(func=ast.Name(id="load_inline") | ast.Attribute(attr="load_inline")):
                    keywords = {str(keyword.arg): value_of(keyword.value, names) for keyword in node.keywords}
                    yield inline_request(*(value_of(argument, names) for argument in node.args), **keywords)
        except (KeyError, TypeError, ValueError):
            continue


def collect(folders: list[Path], solutions: int) -> list[Case]:
    """The distinct requests of the first solutions in the order of their texts' hashes: a fixed, unbiased choice."""
    texts = {file.read_text(errors="replace"): file for folder in folders for file in sorted(folder.rglob("*.py"))}
    cases: dict[str, Case] = {}
    for text in sorted(texts, key=lambda text: hashlib.sha256(text.encode()).digest()):
        new = [request for request in requests_in(text) if request.key not in cases] if "load_inline" in text else []
        cases |= {request.key: Case(texts[text], request) for request in new}
        solutions -= bool(new)
        if solutions <= 0:
            break
    return list(cases.values())


async def attempt(builder: Builder, case: Case, timeout: float) -> Attempt | None:
    outcome = await builder.build(case.request, timeout=timeout, source=case.file.read_text(errors="replace"))
    if isinstance(outcome, BuildFailure) and outcome.timed_out:
        return None
    message = "" if isinstance(outcome, Built) else outcome.message
    return Attempt(isinstance(outcome, Built), outcome.fast, outcome.cpu_seconds, message)


async def compare(cases: list[Case], cache: Path, options: argparse.Namespace) -> dict[str, Any]:
    ours, stock = (
        Builder(cache, capability=options.capability, workers=options.workers, cache_bytes=10 << 30, fast=fast)
        for fast in (True, False)
    )
    started = time.monotonic()
    await ours.start(cuda=any(case.request.with_cuda for case in cases))
    prepared = time.monotonic()
    slots = asyncio.Semaphore(options.workers)
    line = asyncio.Semaphore(options.workers)  # keeps the queue short, so a late stock build is not the very last
    broken_wanted = options.stock // 3
    sampled = {id(case) for case in cases[: options.stock - broken_wanted]}

    async def by_stock(case: Case) -> None:
        async with slots:
            case.stock = await attempt(stock, case, options.timeout)

    async def by_ours(case: Case) -> None:
        async with line, slots:
            case.ours = await attempt(ours, case, options.timeout)

    async def broken_by_stock(group: asyncio.TaskGroup, builds: list[asyncio.Task[None]]) -> None:
        """The rest of the sample is the first cases that the fast path rejected."""
        for case, build in zip(cases, builds, strict=True):
            await build
            rejected = case.ours and case.ours.fast and not case.ours.built
            if rejected and len(sampled) < options.stock and id(case) not in sampled:
                sampled.add(id(case))
                group.create_task(by_stock(case))

    try:
        async with asyncio.timeout(options.time_limit), asyncio.TaskGroup() as group:
            # The long builds go first, so that the short ones fill the gaps at the end.
            for case in cases:
                if id(case) in sampled:
                    group.create_task(by_stock(case))
            builds = [group.create_task(by_ours(case)) for case in cases]
            group.create_task(broken_by_stock(group, builds))
    except TimeoutError:
        print("The time limit was reached; the figures cover what had finished.", file=sys.stderr)
    return {
        "toolchain": str(ours.toolchain),
        "workers": options.workers,
        "prepare_seconds": round(prepared - started, 1),
        "wall_seconds": round(time.monotonic() - prepared, 1),
    }


def summarise(cases: list[Case]) -> dict[str, Any]:
    def median(attempts: list[Attempt]) -> float | None:
        return round(statistics.median(a.cpu_seconds for a in attempts), 2) if attempts else None

    ours = [case.ours for case in cases if case.ours]
    built, failed = [a for a in ours if a.built], [a for a in ours if not a.built]
    pairs = [(case.file, case.ours, case.stock) for case in cases if case.ours and case.stock]
    ratios = [a.cpu_seconds / b.cpu_seconds for _, a, b in pairs if a.built and b.built and b.cpu_seconds]
    return {
        "requests": len(cases),
        "unfinished": len(cases) - len(ours),
        "built": len(built),
        "fast_path_share_of_built": round(sum(a.fast for a in built) / len(built), 3) if built else None,
        "failed": len(failed),
        "fast_path_share_of_failed": round(sum(a.fast for a in failed) / len(failed), 3) if failed else None,
        "median_cpu_seconds": median(built),
        "median_cpu_seconds_to_fail": median(failed),
        "stock_median_cpu_seconds": median([case.stock for case in cases if case.stock and case.stock.built]),
        "median_share_of_stock_cpu": round(statistics.median(ratios), 3) if ratios else None,
        "compared": len(pairs),
        "compared_broken": sum(not b.built for _, _, b in pairs),
        "disagreements": [str(file) for file, a, b in pairs if a.built != b.built],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER", help="searched for *.py solutions")
    parser.add_argument("--solutions", type=int, default=200, help="how many to build (default: 200)")
    parser.add_argument(
        "--stock", type=int, default=30, help="how many requests also get the stock build (default: 30)"
    )
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="builds at a time")
    parser.add_argument("--capability", help="CUDA compute capability (default: 9.0)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one build")
    parser.add_argument("--time-limit", type=float, help="seconds for all builds, the precompiled headers left out")
    parser.add_argument("--json", type=Path, help="write the figures and every build's outcome here")
    parser.add_argument("--verbose", action="store_true", help="say why a request takes the stock build")


async def run(options: argparse.Namespace, settings: ScoringSettings) -> None:
    logging.getLogger("kernelbench_env").setLevel(logging.DEBUG if options.verbose else logging.WARNING)
    if not (cases := collect(options.folders, options.solutions)):
        sys.exit("No solution there calls load_inline.")
    with tempfile.TemporaryDirectory() as cache:
        for shared in ("toolchains", "prebuilt"):  # but no finished builds
            (settings.cache_dir / shared).mkdir(parents=True, exist_ok=True)
            Path(cache, shared).symlink_to(settings.cache_dir / shared)
        os.chmod(cache, 0o755)  # confined compilers may run under another user id
        figures = await compare(cases, Path(cache), options) | summarise(cases)
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):28} {value}")
    if options.json:
        rows = [
            {"file": str(c.file), "ours": c.ours and asdict(c.ours), "stock": c.stock and asdict(c.stock)}
            for c in cases
        ]
        options.json.write_text(json.dumps({**figures, "builds": rows}, indent=1))
