"""Verdicts a minute on folders of solutions.

They are set beside KernelBench's evaluator where `kernelbench` is importable. Give an empty `--cache-dir`, unless the
solutions build nothing.
"""

import argparse
import asyncio
import importlib.util
import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import Scorer, open_scorer
from kernelbench_env.verdict import Depth, Verdict
from scripts.benchmark import upstream
from scripts.benchmark.solutions import Solution, device_seconds, read_solutions

Workloads = dict[str, list[Solution]]
Runs = dict[str, dict[str, Any]]  # by workload, and then by evaluator


async def scored(scorer: Scorer, solution: Solution, depth: Depth) -> Verdict:
    """Says so at once, which shows the solution that is holding up the rest."""
    verdict = await scorer.score(solution.problem, solution.code, depth)
    print("ours:", solution.name, verdict.status, file=sys.stderr, flush=True)
    return verdict


async def ours(workloads: Workloads, settings: ScoringSettings, path: Path | None, depth: Depth) -> Runs:
    """One workload after another, in one scorer. Each is saved as it ends, since a run may be interrupted."""
    opened, runs = time.monotonic(), Runs()
    async with open_scorer(settings) as scorer:
        print(f"Start-up, with any precompiled header, not counted below: {time.monotonic() - opened:.1f} s")
        for name, solutions in workloads.items():
            started = time.monotonic()
            verdicts = await asyncio.gather(*(scored(scorer, each, depth) for each in solutions))
            run = {
                "device": scorer.device.model_dump(),
                "every": 1,
                "seconds": time.monotonic() - started,
                "device_seconds": sum(map(device_seconds, verdicts)),
                "metrics": scorer.metrics(),
                "results": [verdict.model_dump(mode="json") for verdict in verdicts],
            }
            runs[name] = {"ours": run}
            save(path, workloads, runs)
            print(f"ours: {name} took {run['seconds']:.1f} s", file=sys.stderr, flush=True)
        if reused := scorer.metrics()["verdicts_reused"]:
            print(f"warning: The rates are too high. Solutions that repeat another, and cost nothing: {reused:g}")
    return runs


def show(solutions: list[Solution], runs: dict[str, Any]) -> None:
    for n, solution in enumerate(solutions):
        results = [run["results"][n // run["every"]] for run in runs.values() if n % run["every"] == 0]
        cells = [f"{r['status']:13} {format(r['speedup'], '.3f') if r.get('speedup') else '':>7}" for r in results]
        print(f"{solution.problem.id:6}", *cells, sep="  ")
    stages: Counter[str] = Counter()
    for result in runs["ours"]["results"]:
        stages.update(result["stage_seconds"])
    print("Seconds a verdict:", ", ".join(f"{name} {total / len(solutions):.2f}" for name, total in stages.items()))
    correct = sum(result["status"] == "correct" for result in runs["ours"]["results"])
    print(f"{correct} of {len(solutions)} are correct, over {len({each.problem.id for each in solutions})} problems")
    rates = {name: 60 * len(run["results"]) / run["seconds"] for name, run in runs.items()}
    for name, run in runs.items():
        print(f"{name}: {len(run['results'])} in {run['seconds']:.1f} s, {rates[name]:.1f} verdicts a minute")
    if held := runs["ours"]["device_seconds"]:
        print(
            f"Ours held the device for {held:.1f} s, {60 * len(solutions) / held:.1f} verdicts for each minute of that"
        )
    if "upstream" in runs:
        pairs = zip(runs["ours"]["results"][:: runs["upstream"]["every"]], runs["upstream"]["results"], strict=True)
        agreed = [
            (a["status"] == "correct") == (b["status"] == "correct") for a, b in pairs if b["status"] != "timeout"
        ]
        print(f"{rates['ours'] / rates['upstream']:.1f} times upstream's rate")
        print(f"Agreed on whether it is correct: {sum(agreed)} of the {len(agreed)} that upstream finished")


def save(path: Path | None, workloads: Workloads, runs: Runs) -> None:
    if path:
        saved = {name: {"solutions": [each.name for each in workloads[name]], **runs[name]} for name in runs}
        path.write_text(json.dumps(saved, indent=1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="FOLDER", nargs="+", type=Path, help="each is a workload")
    parser.add_argument("--depth", choices=("grade", "test"), default="grade", help="`test` is the tool of that name")
    parser.add_argument("--no-upstream", action="store_true")
    parser.add_argument("--upstream-timeout", type=float, default=300, help="seconds for one evaluation")
    parser.add_argument("--upstream-every", type=int, default=1, metavar="N", help="give it every Nth solution")
    parser.add_argument("--json", type=Path, help="save every result here")


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    workloads = {str(folder): read_solutions(folder, arguments.dataset) for folder in arguments.folders}
    runs = await ours(workloads, settings, arguments.json, arguments.depth)
    for name, solutions in workloads.items():
        if not arguments.no_upstream and importlib.util.find_spec("kernelbench"):
            jobs = [(each.problem.source, each.code) for each in solutions[:: arguments.upstream_every]]
            capability = runs[name]["ours"]["device"]["capability"]
            theirs = upstream.evaluate(jobs, capability, arguments.upstream_timeout)
            runs[name]["upstream"] = theirs | {"every": arguments.upstream_every}
            save(arguments.json, workloads, runs)
        print(f"\n{name}")
        show(solutions, runs[name])
