"""Saved completions in place of a model."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Completion, Prompt, Sampling
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.resources import read_json_lines
from kernelbench_env.runs.records import Phase, Sample
from kernelbench_env.runs.state import read_records


class Saved(BaseModel):
    """The part of a Sample that a replay needs. Without a rollout, it is an episode of its own."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    problem: str
    problem_sizes: dict[str, int] = {}
    text: str
    cut_off: bool = False
    rollout: str | None = None
    episode: int | None = None
    turn: int = 1
    phase: Phase = "train"
    model: str | None = None


Episodes = Mapping[str, Sequence[Sequence[Saved]]]
"""By problem, each episode's turns."""


def read_replay(path: Path, phase: Phase) -> Episodes:
    """From a run folder, or from JSON lines with `problem` and `text`. Only `phase` is taken where there are both."""
    path = Path(os.path.expanduser(path))
    path = path / "samples.jsonl" if path.is_dir() else path
    if path.name == "samples.jsonl" and path.with_name("run.json").is_file():
        saved = [Saved.model_validate(sample, from_attributes=True) for sample, _ in read_records(path, Sample)]
    else:
        saved = list(read_json_lines(path, Saved))
    if not saved:
        raise InputError(f"{path} holds no completions")
    return as_episodes([completion for completion in saved if completion.phase == phase] or saved)


def as_episodes(saved: Iterable[Saved]) -> Episodes:
    rollouts: defaultdict[tuple[str, str | int], dict[int, list[Saved]]] = defaultdict(lambda: defaultdict(list))
    seen: Counter[object] = Counter()
    for number, completion in enumerate(saved):
        key = completion.problem, completion.rollout or number
        # Without numbers, a rollout's n-th line for a turn belongs to its n-th episode.
        episode = seen[key, completion.turn] if completion.episode is None else completion.episode
        seen[key, completion.turn] += 1
        rollouts[key][episode].append(completion)
    episodes: defaultdict[str, list[list[Saved]]] = defaultdict(list)
    # Rollouts that were interrupted go last, so that the others make the same groups again.
    for (problem, _), rollout in sorted(rollouts.items(), key=lambda item: -len(item[1])):
        episodes[problem] += [sorted(rollout[episode], key=lambda part: part.turn) for episode in sorted(rollout)]
    return dict(episodes)


class Replay:
    """Gives each problem's episodes in order, and starts over when they run out. A short one repeats its last turn."""

    context_tokens = None
    model = ""
    requests = 0

    def __init__(self, episodes: Episodes, tokenizer: ChatTokenizer) -> None:
        self._episodes = episodes
        self._tokenizer = tokenizer

    async def sample(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        episodes = self._episodes[prompt.problem_id]
        chosen = [episodes[(prompt.episode + n) % len(episodes)][: prompt.turn][-1] for n in range(count)]
        return [replace(self._tokenizer.from_text(prompt, s.text, s.cut_off), model=s.model or "") for s in chosen]
