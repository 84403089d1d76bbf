"""The samples that a stored run's results rest on, for a replay or a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kernelbench_env.errors import InputError
from kernelbench_env.runs.evaluation import of_whole_rollouts
from kernelbench_env.runs.records import Phase, Sample
from kernelbench_env.runs.state import RunState, load_state, read_records


@dataclass(frozen=True)
class Results:
    state: RunState
    samples: list[Sample]
    description: str
    left_out: Mapping[str, str]


def read_run(run_dir: Path, keep_text: bool = False) -> tuple[RunState, list[Sample]]:
    """The samples come without their prompts and, by default, with nothing but figures, so that a long run fits."""
    if not (run_dir / "run.json").is_file():
        raise InputError(f"{run_dir} is not a run folder: it has no run.json.")
    state = load_state(run_dir)
    records = islice(read_records(run_dir / "samples.jsonl", Sample), state.samples)
    return state, [s.model_copy(update={"messages": []}) if keep_text else _figures_of(s) for s, _ in records]


def _figures_of(sample: Sample) -> Sample:
    verdict = sample.verdict.model_copy(update={"feedback": "", "hotspots": (), "left_to_torch": (), "evidence": None})
    return sample.model_copy(update={"messages": [], "steps": [], "text": "", "verdict": verdict})


def read_results(run_dir: Path, phase: Phase = "eval", step: int | None = None, keep_text: bool = False) -> Results:
    state, samples = read_run(run_dir, keep_text)
    if step is not None and step not in (steps := [evaluation.step for evaluation in state.evaluations]):
        known = f"It has them at {', '.join(map(str, dict.fromkeys(steps)))}." if steps else "It has none."
        raise InputError(f"{run_dir} has no evaluation at step {step}. {known}")
    return results_of(state, samples, phase, step)


def results_of(state: RunState, samples: Sequence[Sample], phase: Phase = "eval", step: int | None = None) -> Results:
    """One evaluation, by default the latest, or the training samples. `phase` chooses where the run has both.

    A training run's evaluations are of different weights, so they are never mixed.
    """
    training = [sample for sample in samples if sample.phase == "train"]
    evaluated = counted([sample for sample in samples if sample.phase == "eval"], state)
    latest = next((each for each in reversed(state.evaluations) if step in (None, each.step)), None)
    if state.command == "evaluate":
        return Results(state, evaluated, "its evaluation", latest.left_out if latest else {})
    if latest and (phase == "eval" or not training):
        so_far = [sample for sample in evaluated if sample.step == latest.step and sample.time <= latest.time]
        # A pass that was interrupted may have come before it, at the same step.
        own = so_far[max(0, len(so_far) - latest.samples) :]
        return Results(state, own, f"its evaluation at step {latest.step}", latest.left_out)
    if training:
        return Results(state, training, "its training samples", {})
    return Results(state, evaluated, "its unfinished evaluation", {})


def counted(samples: Sequence[Sample], state: RunState) -> list[Sample]:
    """Of an evaluation's samples. An unfinished rollout is played again, and only that second play counts."""
    episodes = state.settings.get("eval_samples") or state.settings.get("group_size")
    return of_whole_rollouts(samples, episodes) if episodes else list(samples)
