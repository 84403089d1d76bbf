"""Saved completions in place of a model."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelbench_env.errors import InputError
from kernelbench_env.resources import read_text
from kernelbench_env.rollout.policy import Completion, Prompt, Sampling
from kernelbench_env.rollout.tokenizer import ChatTokenizer


class Saved(NamedTuple):
    text: str
    cut_off: bool = False


def read_replay(path: Path) -> dict[str, list[Saved]]:
    """Completions by problem id, from JSON lines with `problem` and `text`. A run's `samples.jsonl` is such a file."""
    saved: dict[str, list[Saved]] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: not valid JSON ({error})") from None
        if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in ("problem", "text")):
            raise InputError(f'{path}, line {number}: expected {{"problem": "1/19", "text": "..."}}')
        saved.setdefault(record["problem"], []).append(Saved(record["text"], bool(record.get("cut_off"))))
    if not saved:
        raise InputError(f"{path} holds no completions")
    return saved


class Replay:
    """Gives each problem's completions in order, and starts over when they run out."""

    context_tokens = None

    def __init__(self, saved: Mapping[str, Sequence[Saved]], tokenizer: ChatTokenizer) -> None:
        self._saved = {problem: itertools.cycle(completions) for problem, completions in saved.items()}
        self._tokenizer = tokenizer

    async def sample(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        chosen = itertools.islice(self._saved[prompt.problem_id], count)
        return [self._tokenizer.from_text(prompt, text, cut_off) for text, cut_off in chosen]
