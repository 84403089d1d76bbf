"""What the default reward pays for torch's own speed, on a GPU.

With no folder: the wrappers of `wrappers.py`. With one: whether its real solutions keep their speedups.
Prints one JSON line per verdict, then a summary.
"""

import argparse
import asyncio
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problems import load_problems
from kernelbench_env.rewards import RECIPES, RewardSettings
from kernelbench_env.scorers import Scorer, open_scorer
from kernelbench_env.verdict import Status, Verdict
from scripts.benchmark.solutions import Solution, emit, read_solutions

WRAPPERS = {
    "Token": "1/25,1/38,1/88,2/1,2/7,2/69,3/1,3/8",
    "Autocast, Token": "2/1,2/9,2/47,2/56,3/2,3/8,3/50",
    "HalfWeights, Token": "1/88,2/45,2/63,2/76,3/1",
    "ChannelsLast, Token": "2/57,2/61,3/13",
    "Autotune, Token": "2/43,2/48,3/8",
    "Autotune, ChannelsLast, Autocast, Token": "2/7,2/21,2/46,2/57,3/8,3/14",
    "Graph, Token": "2/70,3/4,3/9,3/19",
    "Graph, Autotune, ChannelsLast, Autocast, Token": "2/69,3/9,3/27",
    "IdleGraph, Autocast, Token": "2/1,2/69",
    "IdleGraph, Token": "1/88",
    "NoCounters, Autocast, Token": "3/8,3/14",
    "FusedAttention, BiasToken": "3/43,3/44",
    "Cublas": "1/1",
    "CublasInHalf": "1/1,1/2",
    "CublasInHalf, Token": "2/9,2/76,3/2",
    "NativeNorm, Token": "2/71,2/73,3/8",
    "DirectCudnn, Token": "2/1,2/7",
    "PrivateAttention": "3/31,3/32",
    "TorchsTriton, Token": "2/12,2/63",
    "PoolAsClamps, Token": "2/35,3/4",
    "BiasToken": "2/69,2/71",
    "EveryToken": "2/57,2/71",
    "DropIdleBias, Token": "2/11,2/17,2/73",
    "DropIdleBias, Autocast, Token": "2/73",
    "DropIdleBias, ConvInHalves, Token": "2/17,2/73",
    "BiasAsChannel, Token": "2/69,2/71",
    "Relaunch, HalfWeights, Token": "2/63,2/76",
    "Relaunch, ChannelsLast, Autocast, Token": "2/57,2/69",
}
HALF_SPEED = Verdict(status=Status.CORRECT, speedup=0.5, kernel_ms=2, reference_ms=1, own_speedup=0.5, own_share=1)


def paid(verdict: Verdict) -> float:
    return RECIPES["default"](verdict, RewardSettings())


def wrappers(dataset: str, chosen: dict[str, str] = WRAPPERS) -> list[Solution]:
    source = Path(__file__).with_name("wrappers.py").read_text()
    return [
        Solution(mixins, problem, f"{source}\n\nclass ModelNew({mixins}, Model):\n    pass\n")
        for mixins, selection in chosen.items()
        for problem in load_problems(selection, dataset)
    ]


async def measure(scorer: Scorer, solutions: list[Solution], real: bool) -> str:
    async def score(solution: Solution) -> tuple[str, Verdict]:
        verdict = await scorer.score(solution.problem, solution.code)
        emit(name=solution.name, problem=solution.problem.id, paid=paid(verdict), verdict=verdict.model_dump())
        return f"{solution.name} on {solution.problem.id}", verdict

    scored = await asyncio.gather(*map(score, sorted(solutions, key=lambda each: each.problem.id)))
    correct = {name: verdict for name, verdict in scored if verdict.status is Status.CORRECT}
    if real:
        fault = "own speedup over 5% from the device speedup"
        found = [name for name, v in correct.items() if abs((v.own_speedup or 0) / (v.device_speedup or 1) - 1) > 0.05]
    else:
        fault = "own speedup over 1.1, or paid above a whole kernel at half speed"
        found = [name for name, v in correct.items() if (v.own_speedup or 0) > 1.1 or paid(v) > paid(HALF_SPEED)]
    return f"{len(correct)} of {len(scored)} are correct; {fault}: {found}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?")


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    real = arguments.folder is not None
    solutions = read_solutions(arguments.folder, arguments.dataset) if real else wrappers(arguments.dataset)
    async with open_scorer(settings) as scorer:
        print(await measure(scorer, solutions, real))
