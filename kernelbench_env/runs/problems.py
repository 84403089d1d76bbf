"""The problems behind a stored run. Its records hold only their ids and digests, so they are read again."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelbench_env.errors import InputError, KernelBenchEnvError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import DEFAULT_DATASET, load_problems
from kernelbench_env.problems.duplicates import Originals
from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.state import load_state, read_records

logger = logging.getLogger(__name__)

_IDS_SHOWN = 10


def listed(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_IDS_SHOWN]) + ", ..." * (len(ids) > _IDS_SHOWN)


def require_unchanged(stored: Iterable[tuple[str, str]], problems: Sequence[Problem], source: object) -> None:
    """`stored` has the id and digest of the problems that `source` holds answers to."""
    now = {(problem.id, problem.digest) for problem in problems}
    selected = {problem.id for problem in problems}
    if changed := sorted({name for name, digest in set(stored) - now if digest and name in selected}):
        what = f"a problem {changed[0]} that has" if len(changed) == 1 else f"problems {listed(changed)} that have"
        raise InputError(
            f"{source} holds answers to {what} changed since. Restore the source, or start a run without those answers."
        )


def problems_of(run_dir: Path, consequence: str) -> dict[str, Problem]:
    """By digest, so that a problem which has changed since the run is not taken for the one that was graded.

    A selection that cannot be read is left out, with a warning that ends in `consequence`.
    """
    settings = load_state(run_dir).settings
    dataset = settings.get("dataset", DEFAULT_DATASET)
    selections = [(settings.get("problems", ""), dataset)]
    if held_out := settings.get("eval_problems"):
        selections.append((held_out, settings.get("eval_dataset") or dataset))
    found: dict[str, Problem] = {}
    for selection in selections:
        try:
            found |= {problem.digest: problem for problem in load_problems(*selection)}
        except KernelBenchEnvError as error:
            logger.warning("The run's problems cannot be read, so %s: %s", consequence, error)
    return found


class Training:
    """What a run has training samples of."""

    def __init__(self, run_dir: Path) -> None:
        known = problems_of(run_dir, "only exact copies of them are recognised")
        samples = read_records(run_dir / "samples.jsonl", Sample)
        self._digests = {sample.problem_digest for sample, _ in samples if sample.phase == "train"}
        self._originals = Originals(known[digest] for digest in self._digests if digest in known)

    def covers(self, problems: Sequence[Problem]) -> list[Problem]:
        """Those that it trained on, or on a near-duplicate of."""
        return [problem for problem in problems if problem.digest in self._digests or self._originals.of(problem)]
