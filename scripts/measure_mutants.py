"""The share of seeded faults that each protocol catches. Prints one JSON line per mutant, then the survivors.

The kernels are a folder's solutions or, with no folder, the bundled examples for the device. Each survivor of
`strict` is run beside its kernel, to measure what the fault changes. Where that is nothing, only reading it can tell
whether other inputs would show it. On a GPU the survivors are also scored under `precision: fp32`.
"""

import argparse
import asyncio
from pathlib import Path

from in_process import emit
from mutants import GAP, Mutant, sampled, side_by_side
from solutions import Solution, read_solutions

from kernelbench_env.config import ScoringSettings
from kernelbench_env.examples import example_answers
from kernelbench_env.problems import DEFAULT_DATASET, load_problem
from kernelbench_env.scorers import Scorer, open_scorer
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status

Seeded = list[tuple[Solution, Mutant]]
NOT_COUNTED = (Status.COMPILE_ERROR, Status.UNSCORED)


async def seed_faults(scorer: Scorer, arguments: argparse.Namespace) -> Seeded:
    if arguments.folder:
        solutions = read_solutions(arguments.folder, arguments.dataset)
    else:
        examples = example_answers(scorer.device.language).items()
        solutions = [Solution(id, load_problem(id), extract_code(answers[0]) or "") for id, answers in examples]
    verdicts = await asyncio.gather(*(scorer.score(each.problem, each.code) for each in solutions))
    seeded = []
    for solution, verdict in zip(solutions, verdicts, strict=True):
        correct = verdict.status is Status.CORRECT
        seeded += [(solution, mutant) for mutant in sampled(solution.code, arguments.per_kernel) if correct]
    return seeded


async def survivors(scorer: Scorer, seeded: Seeded, protocol: str) -> tuple[Seeded, str]:
    async def judged(solution: Solution, mutant: Mutant) -> tuple[Status, str]:
        verdict, change = await scorer.score(solution.problem, mutant.code), ""
        if verdict.status is Status.CORRECT and protocol == "strict":
            said = (await scorer.score(solution.problem, side_by_side(solution.code, mutant.code))).feedback
            change = found[0] if (found := GAP.search(said)) else f"not compared: {said}"
        where = {"protocol": protocol, "solution": solution.name, "fault": mutant.fault, "line": mutant.line}
        emit(**where, status=verdict.status, change=change, feedback=verdict.feedback)
        return verdict.status, f"\n  {solution.name}, {mutant.fault}, line {mutant.line} {change}"

    results = await asyncio.gather(*(judged(*each) for each in seeded))
    counted = sum(status not in NOT_COUNTED for status, _ in results)
    passed = [line for status, line in results if status is Status.CORRECT]
    left = [each for each, (status, _) in zip(seeded, results, strict=True) if status is Status.CORRECT]
    return left, f"{protocol} catches {counted - len(passed)} of the {counted} mutants that compile{''.join(passed)}"


async def in_fp32(settings: ScoringSettings, seeded: Seeded) -> str:
    """Only the mutants of kernels that are themselves right in fp32."""
    async with open_scorer(settings.model_copy(update={"precision": "fp32"})) as scorer:
        verdicts = await asyncio.gather(*(scorer.score(each.problem, each.code) for each, _ in seeded))
        exact = [each for each, verdict in zip(seeded, verdicts, strict=True) if verdict.status is Status.CORRECT]
        return (await survivors(scorer, exact, "strict in fp32"))[1]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--per-kernel", type=int, default=20, help="the most mutants of one kernel")
    parser.add_argument("--protocols", nargs="+", default=["strict", "kernelbench"])
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir)
    arguments = parser.parse_args()
    seeded, summaries = None, []
    for protocol in arguments.protocols:
        settings = ScoringSettings(protocol=protocol, devices=arguments.devices, cache_dir=arguments.cache_dir)
        async with open_scorer(settings) as scorer:
            seeded = seeded or await seed_faults(scorer, arguments)
            left, summary = await survivors(scorer, seeded, protocol)
        summaries.append(summary)
        if protocol == "strict" and scorer.device.kind == "cuda":
            summaries.append(await in_fp32(settings, left))
    print(*summaries, sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
