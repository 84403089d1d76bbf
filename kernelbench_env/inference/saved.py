"""Reads the answers that a replay gives: a run's, those in a JSONL file, or a folder of KernelBench's kernel files."""

import hashlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from kernelbench_env.errors import InputError
from kernelbench_env.runs.records import Phase, Sample
from kernelbench_env.runs.results import read_results
from kernelbench_env.runs.state import RunState
from kernelbench_env.runs.tool_calls import Step
from kernelbench_env.system.resources import read_json_lines, read_text

logger = logging.getLogger(__name__)

_KERNEL_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")
_KERNEL_FILES = "level_L_problem_P_sample_S_kernel.py"


class Line(BaseModel):
    """The part of a Sample that a file can give. Without a rollout, it is an episode of its own."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    problem: str
    problem_digest: str = ""
    problem_sizes: dict[str, int] = {}
    steps: list[Step] = []
    text: str
    cut_off: bool = False
    rollout: str | None = None
    episode: int | None = None
    turn: int = 1
    phase: Phase = "train"
    model: str | None = None
    file: str | None = None


Answer = Line | Sample


@dataclass(frozen=True)
class Saved:
    episodes: Mapping[str, Sequence[Sequence[Answer]]] = field(default_factory=dict)
    """By problem, each episode's turns."""
    run: RunState | None = None
    """The run that graded them, if one did."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The problems that their evaluation left out, and why."""

    @property
    def answers(self) -> list[Answer]:
        return [answer for episodes in self.episodes.values() for episode in episodes for answer in episode]

    @property
    def digest(self) -> str | None:
        """Of the answers in the order in which they are played, by which a resumed replay finds its place."""
        if not self.episodes:
            return None
        digest = hashlib.sha256()
        for answer in self.answers:
            calls = [(call.name, call.code) for step in answer.steps for call in step.calls]
            digest.update(ascii((answer.problem, answer.turn, answer.text, *calls)).encode())
        return digest.hexdigest()


def read_saved(path: Path, phase: Phase) -> Saved:
    """Only `phase` is taken where there are both."""
    path = Path(os.path.expanduser(path))
    folder = path.parent if path.name == "samples.jsonl" else path
    if (folder / "run.json").is_file():
        results = read_results(folder, phase, keep_text=True)
        logger.info("Replaying %s: %s.", folder, results.description)
        saved = Saved(as_episodes(results.samples), results.state, results.left_out)
    elif path.is_dir() and not (path / "samples.jsonl").is_file():
        saved = Saved(as_episodes(_kernel_files(path)))
    else:
        lines = list(read_json_lines(path / "samples.jsonl" if path.is_dir() else path, Line))
        saved = Saved(as_episodes([line for line in lines if line.phase == phase] or lines))
    if not saved.episodes:
        raise InputError(f"{path} holds no completions")
    return saved


def as_episodes(answers: Iterable[Answer]) -> dict[str, list[list[Answer]]]:
    rollouts: defaultdict[tuple[str, str | int], dict[int, list[Answer]]] = defaultdict(lambda: defaultdict(list))
    seen: Counter[object] = Counter()
    for number, answer in enumerate(answers):
        key = answer.problem.strip(), answer.rollout or number
        # Without numbers, a rollout's n-th line for a turn belongs to its n-th episode.
        episode = seen[key, answer.turn] if answer.episode is None else answer.episode
        seen[key, answer.turn] += 1
        rollouts[key][episode].append(answer)
    episodes: defaultdict[str, list[list[Answer]]] = defaultdict(list)
    # Rollouts that were interrupted go last, so that the others make the same groups again.
    for (problem, _), rollout in sorted(rollouts.items(), key=lambda item: -len(item[1])):
        episodes[problem] += [sorted(rollout[episode], key=lambda part: part.turn) for episode in sorted(rollout)]
    return dict(episodes)


def _kernel_files(folder: Path) -> list[Line]:
    numbered, others = [], []
    for path in sorted(folder.glob("[!.]*.py")):
        if name := _KERNEL_FILE.fullmatch(path.name):
            numbered.append((int(name[1]), int(name[2]), int(name[3]), path))
        else:
            others.append(path.name)
    if not numbered:
        inside = next(folder.glob("*/level_*_kernel.py"), None) or next(folder.glob("*/run.json"), None)
        hint = f" Name one of the runs in it, such as {inside.parent}." if inside else ""
        raise InputError(f"{folder} holds no samples.jsonl, and no files named like {_KERNEL_FILES}.{hint}")
    if others:
        logger.warning(
            "Skipping %d files that are not named like %s, such as %s.", len(others), _KERNEL_FILES, others[0]
        )
    return [
        Line(problem=f"{level}/{problem}", text=read_text(path), file=path.name)
        for level, problem, _, path in sorted(numbered)
    ]
