"""Each problem's best kernel, as a file that can stand in for the original.

The best of many noisy figures is too good, so the best few are graded afresh, and `checks` finds where each can be
trusted. `file` then writes the problem, the kernel and `runtime` into one module.
"""

import ast
import logging
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kernelbench_env import scorers
from kernelbench_env.compiler.flags import with_usable_standard
from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problems
from kernelbench_env.problems.names import free_name, names_in, on_import
from kernelbench_env.runs.export import Criteria
from kernelbench_env.runs.modules.checks import Checks, Fit, Unusable, Usable, failure
from kernelbench_env.runs.modules.file import module_text, speeds
from kernelbench_env.runs.problems import problems_of
from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.state import GRADING_SETTINGS, RunState, load_state, read_records
from kernelbench_env.settings import EnvSettings
from kernelbench_env.sizes import resized
from kernelbench_env.submission import extract_code
from kernelbench_env.system.resources import replacing, require_writable, writing
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import Status, Verdict

logger = logging.getLogger(__name__)

AT_A_TIME, MOST_TRIED = 3, 12
_NEWEST_STANDARD = ["-std=c++20"]  # that any supported torch needs, and that all of them build under


@dataclass(frozen=True)
class Exported:
    problem: str
    file: Path | None
    summary: str
    """Its speeds, or why there is no file."""


async def export_modules(run_dir: Path, folder: Path, criteria: Criteria, given: EnvSettings) -> list[Exported]:
    """The run says how kernels are graded, and `given` where."""
    require_writable("--out", folder)
    settings = _settings(load_state(run_dir), given)
    known = problems_of(run_dir, "no module is made for them")
    if "problems" in given.model_fields_set:
        known |= {problem.digest: problem for problem in load_problems(given.problems, given.dataset)}
    candidates, outcomes = _candidates(run_dir, known, criteria)
    if not candidates:
        return outcomes

    usable: dict[Problem, list[Usable]] = {}
    async with scorers.open_scorer(settings) as scorer:
        checks = Checks(scorer, settings)
        for problem, codes in candidates.items():
            logger.info("Grading the best kernels for %s again.", problem.id)
            try:
                usable[problem] = await _usable(checks, await checks.fit(problem), codes)
            except Unusable as reason:
                outcomes.append(Exported(problem.id, None, str(reason)))
    if not usable:
        return outcomes

    names: set[str] = set()
    async with scorers.open_scorer(settings.model_copy(update={"baseline": "compile"})) as scorer:
        for problem, kernels in usable.items():
            logger.info("Timing those for %s against torch.compile.", problem.id)
            verdicts = await run_all(scorer.score(problem, kernel.code) for kernel in kernels)
            # `unscored` is no fault of the kernel's: not every reference compiles.
            pairs = zip(kernels, verdicts, strict=True)
            if not (sound := [pair for pair in pairs if pair[1].status in (Status.CORRECT, Status.UNSCORED)]):
                outcomes.append(Exported(problem.id, None, f"graded once more, its best is {failure(verdicts[0])}"))
                continue
            kernel, compiled = max(sound, key=lambda pair: pair[0].eager.speedup or 0)
            names.add(name := free_name(f"kernel_{problem.id.removesuffix('.py')}".lower(), names))
            with writing(path := folder / f"{name}.py"), replacing(path) as file:
                file.write(module_text(kernel, compiled, scorer.device, settings))
            outcomes.append(Exported(problem.id, path, speeds(kernel, compiled)))
    return outcomes


def _settings(state: RunState, given: EnvSettings) -> ScoringSettings:
    """Whatever the run allowed, a kernel for use must pass the strict checks on a checkpoint's weights."""
    values = {key: state.graded_under[key] for key in GRADING_SETTINGS if key in state.graded_under}
    if state.device_info and state.device_info.kind == "cpu":
        values["devices"] = "cpu"
    values |= {key: getattr(given, key) for key in given.model_fields_set if key in ScoringSettings.model_fields}
    try:
        return ScoringSettings(**values | {"protocol": "strict", "weights": "loaded", "baseline": "eager"})
    except ValueError as error:
        raise InputError(f"The run's settings cannot be used here: {error}") from None


def _candidates(
    run_dir: Path, known: dict[str, Problem], criteria: Criteria
) -> tuple[dict[Problem, list[str]], list[Exported]]:
    """Each problem's distinct kernels, fastest first, and the problems that have none."""
    found: defaultdict[Problem, dict[str, float]] = defaultdict(dict)
    lacking: dict[str, str] = {}
    for sample, _ in read_records(run_dir / "samples.jsonl", Sample):
        if sample.problem_digest not in known:
            lacking[sample.problem] = "the problem has moved or changed since the run. Name it with --env.problems"
        elif not _is_fast(sample.verdict, criteria) or (code := extract_code(sample.text)) is None:
            lacking[sample.problem] = "no answer is correct" + " and fast enough" * (criteria != Criteria())
        else:
            speedups = found[resized(known[sample.problem_digest], sample.problem_sizes)]
            speedups[code] = max(speedups.get(code, 0), sample.verdict.speedup or 0)
            if len(speedups) > MOST_TRIED:
                del speedups[min(speedups, key=speedups.__getitem__)]
    ranked = {problem: sorted(each, key=each.__getitem__, reverse=True) for problem, each in found.items()}
    solved = {problem.id for problem in found}
    return ranked, [Exported(name, None, reason) for name, reason in lacking.items() if name not in solved]


def _is_fast(verdict: Verdict, criteria: Criteria) -> bool:
    own = criteria.min_own_speedup is None or (verdict.own_speedup or 0) > criteria.min_own_speedup
    return own and (verdict.speedup or 0) > criteria.min_speedup


async def _usable(checks: Checks, fit: Fit, codes: list[str]) -> list[Usable]:
    async def tried(code: str) -> Usable | Unusable:
        try:
            return await checks.usable(fit, _portable(code))
        except Unusable as reason:
            return reason

    results: list[Usable | Unusable] = []
    for start in range(0, len(codes), AT_A_TIME):
        results += await run_all(map(tried, codes[start : start + AT_A_TIME]))
        if usable := [each for each in results if isinstance(each, Usable)]:
            return usable
    raise Unusable(f"no kernel is usable, of the {len(codes)} tried. As for the fastest: {results[0]}")


def _portable(code: str) -> str:
    """The scorer raises a C++ standard that is too old for torch's headers, and torch itself does not."""
    try:
        with warnings.catch_warnings(action="ignore"):
            modules = names_in(on_import(ast.parse(code))).modules
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Unusable("this version of Python cannot read it") from None
    if needed := sorted({module.partition(".")[0] for module in modules} & {"problem", "kernelbench_env"}):
        raise Unusable(f"it imports `{needed[0]}`, which is there only while it is graded")
    return "\n".join(with_usable_standard(code.split("\n"), _NEWEST_STANDARD))
