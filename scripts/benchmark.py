"""Verdicts a minute on a folder of solutions, beside KernelBench's evaluator where `kernelbench` is importable."""

import argparse
import asyncio
import importlib.util
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import upstream
from solutions import Solution, read_solutions

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problems import DEFAULT_DATASET
from kernelbench_env.scorers import open_scorer


async def ours(solutions: list[Solution], settings: ScoringSettings) -> dict[str, Any]:
    opened = time.monotonic()
    async with open_scorer(settings) as scorer:
        started = time.monotonic()
        verdicts = await asyncio.gather(*(scorer.score(each.problem, each.code) for each in solutions))
        return {
            "device": scorer.device.model_dump(),
            "startup_seconds": started - opened,
            "seconds": time.monotonic() - started,
            "metrics": scorer.metrics(),
            "results": [verdict.model_dump(mode="json") for verdict in verdicts],
        }


def show(solutions: list[Solution], runs: dict[str, Any]) -> None:
    for n, solution in enumerate(solutions):
        results = [run["results"][n] for run in runs.values()]
        cells = [f"{r['status']:13} {format(r['speedup'], '.3f') if r.get('speedup') else '':>7}" for r in results]
        print(f"{solution.problem.id:6}", *cells, sep="  ")
    stages: Counter[str] = Counter()
    for result in runs["ours"]["results"]:
        stages.update(result["stage_seconds"])
    print("Seconds a verdict:", ", ".join(f"{name} {total / len(solutions):.2f}" for name, total in stages.items()))
    print(f"Start-up, with any precompiled header, not counted below: {runs['ours']['startup_seconds']:.1f} s")
    for name, run in runs.items():
        print(f"{name}: {run['seconds']:.1f} s, {60 * len(solutions) / run['seconds']:.1f} verdicts a minute")
    if "upstream" in runs:
        pairs = zip(runs["ours"]["results"], runs["upstream"]["results"], strict=True)
        agreed = [
            (a["status"] == "correct") == (b["status"] == "correct") for a, b in pairs if b["status"] != "timeout"
        ]
        print(f"{runs['upstream']['seconds'] / runs['ours']['seconds']:.1f} times upstream's rate")
        print(f"Agreed on whether it is correct: {sum(agreed)} of the {len(agreed)} that upstream finished")


def save(path: Path | None, solutions: list[Solution], runs: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps({"solutions": [each.name for each in solutions], **runs}, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    parser.add_argument("--devices", default="cuda:0")
    parser.add_argument("--protocol", default="strict")
    parser.add_argument("--cache-dir", type=Path, help="by default an empty one")
    parser.add_argument("--no-upstream", action="store_true")
    parser.add_argument("--upstream-timeout", type=float, default=300, help="seconds for one evaluation")
    parser.add_argument("--json", type=Path, help="save every result here")
    arguments = parser.parse_args()
    solutions = read_solutions(arguments.folder, arguments.dataset)
    with tempfile.TemporaryDirectory() as empty:
        settings = ScoringSettings(
            devices=arguments.devices, protocol=arguments.protocol, cache_dir=arguments.cache_dir or Path(empty)
        )
        runs = {"ours": asyncio.run(ours(solutions, settings))}
    save(arguments.json, solutions, runs)  # upstream takes minutes, and may be interrupted
    if not arguments.no_upstream and importlib.util.find_spec("kernelbench"):
        jobs = [(each.problem.source, each.code) for each in solutions]
        runs["upstream"] = upstream.evaluate(jobs, runs["ours"]["device"]["capability"], arguments.upstream_timeout)
    save(arguments.json, solutions, runs)
    show(solutions, runs)


if __name__ == "__main__":
    main()
