"""Turns a run's samples into training data, and into the files that KernelBench's own evaluator reads.

No column is ever null, since `datasets` takes a column's type from the first lines of a file.
"""

import functools
import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.problem import Problem
from kernelbench_env.rewards import credit_of
from kernelbench_env.runs.problems import problems_of
from kernelbench_env.runs.records import Outcome, Sample
from kernelbench_env.runs.standalone import standing_alone
from kernelbench_env.runs.state import read_records
from kernelbench_env.runs.tool_calls import SCHEMAS, Message
from kernelbench_env.sizes import resized
from kernelbench_env.submission import extract_code, strip_reasoning
from kernelbench_env.system.resources import replacing, writing
from kernelbench_env.verdict import Verdict

logger = logging.getLogger(__name__)

_LEAST_CREDIT = 0.5


@dataclass(frozen=True)
class Criteria:
    """Which completions a dataset teaches, and in what form."""

    min_speedup: float = 0.0
    held_out: bool = False
    reasoning: bool = True
    min_own_speedup: float | None = None

    def covers(self, sample: Sample) -> bool:
        return sample.reward is not None and (self.held_out or sample.phase == "train")

    def teaches(self, sample: Sample) -> bool:
        fast = (sample.verdict.speedup or 0) > self.min_speedup
        return self.covers(sample) and not sample.cut_off and fast and self._earns_it(sample.verdict)

    def _earns_it(self, verdict: Verdict) -> bool:
        """By default, wrappers of torch and hopelessly slow kernels do not: the reward withholds most of their pay."""
        if self.min_own_speedup is not None:
            return (verdict.own_speedup or 0) > self.min_own_speedup
        older_than_own_speed = "own_speedup" not in verdict.model_fields_set
        return older_than_own_speed or credit_of(verdict) >= _LEAST_CREDIT

    def reply(self, text: str) -> list[Message]:
        return [{"role": "assistant", "content": self._said(text)}]

    def exchanges(self, sample: Sample, answer: str) -> Iterator[tuple[list[Message], list[Message]]]:
        """Each well-formed reply with its prompt, and the answer last. So tools' results are only ever in a prompt."""
        prompt = sample.messages
        for step in sample.steps:
            messages = step.model_copy(update={"text": self._said(step.text)}).messages(parsed=True)
            if all(call.verdict for call in step.calls):
                yield prompt, messages[:1]
            prompt = prompt + messages
        yield prompt, self.reply(answer)

    def _said(self, text: str) -> str:
        return text if self.reasoning else strip_reasoning(text).strip()


class Completer:
    """Makes a run's correct answers stand alone, and remembers the samples that needed it."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self.completed: set[tuple[str, int, int]] = set()
        self.dependent: set[tuple[str, int, int]] = set()

    def text(self, sample: Sample) -> str | None:
        """The completion, with what its code took from the problem written into it. None if that cannot be done."""
        code = (extract_code(sample.text) or "").strip()
        whole = standing_alone(code, lambda: self._source(sample))
        if whole == code:
            return sample.text
        name = (sample.rollout, sample.turn, sample.episode)
        if whole is not None:
            text = whole.join(sample.text.rsplit(code, 1))
            if (extract_code(text) or "").strip() == whole.strip():
                self.completed.add(name)
                return text
        self.dependent.add(name)
        return None

    def _source(self, sample: Sample) -> str | None:
        problem = self._problems.get(sample.problem_digest)
        return resized(problem, sample.problem_sizes).source if problem else None

    @functools.cached_property
    def _problems(self) -> dict[str, Problem]:
        try:
            return problems_of(self._run_dir, "no answer is completed from them")
        except KernelBenchEnvError as error:
            logger.warning("The run's settings cannot be read, so no answer is completed from its problems: %s", error)
            return {}


def export_sft(run_dir: Path, path: Path, criteria: Criteria, completer: Completer) -> int:
    """Each correct completion once. The prompt is its own column, so that earlier, failed turns are not learned."""
    measured = all(sample.verdict.own_speedup for sample in _samples(run_dir) if criteria.teaches(sample))
    rows = (
        {
            "prompt": prompt,
            "completion": completion,
            **({"tools": SCHEMAS} if sample.tools else {}),
            "problem": sample.problem,
            "turn": sample.turn,
            "speedup": sample.verdict.speedup,
            "reward": sample.reward,
            **sample.verdict.model_dump(include={"own_speedup", "own_share"} if measured else set()),
        }
        for sample in _samples(run_dir)
        if criteria.teaches(sample) and (text := completer.text(sample)) is not None
        for prompt, completion in criteria.exchanges(sample, text)
    )
    return _write_rows(path, _distinct(rows, "prompt", "completion"))


def export_preferences(run_dir: Path, path: Path, criteria: Criteria, completer: Completer) -> int:
    """The best and the worst completion of each prompt in a rollout, unless only timing noise tells them apart.

    Siblings seldom make the same tool calls, so both answers are put after the calls of the better one.
    """
    wanted = _pairs(run_dir, criteria, completer)

    def rows() -> Iterator[dict[str, Any]]:
        halves: dict[int, Sample] = {}
        for number, sample in enumerate(_samples(run_dir)):
            if (pair := wanted.get(number)) is None:
                continue
            halves[number] = sample
            if number == max(pair):
                chosen, rejected = (halves.pop(half) for half in pair)
                *_, (prompt, answer) = criteria.exchanges(chosen, completer.text(chosen) or chosen.text)
                yield {
                    "prompt": prompt,
                    **({"tools": SCHEMAS} if chosen.tools else {}),
                    "chosen": answer,
                    "rejected": criteria.reply(rejected.text),
                    "problem": chosen.problem,
                    "chosen_reward": chosen.reward,
                    "rejected_reward": rejected.reward,
                    "rejected_status": rejected.verdict.status,
                }

    differing = (row for row in rows() if row["chosen"] != row["rejected"])
    return _write_rows(path, _distinct(differing, "prompt", "chosen", "rejected"))


def export_kernels(run_dir: Path, folder: Path, completer: Completer) -> int:
    """Each episode's last turn. Failures are written too: leaving them out would flatter the evaluation."""
    numbers: dict[tuple[str, int], int] = {}
    episodes: Counter[str] = Counter()
    for sample in _samples(run_dir):
        if not (name := re.fullmatch(r"(\d+)/(\d+)", sample.problem)):
            continue
        episode = (sample.rollout, sample.episode)
        if episode not in numbers:
            numbers[episode] = episodes[sample.problem]
            episodes[sample.problem] += 1
        # An episode's turns are recorded in order, so each replaces the one before.
        replayed = re.search(r"_sample_(\d+)_kernel", sample.file or "")
        number = replayed[1] if replayed else numbers[episode]
        path = folder / f"level_{name[1]}_problem_{name[2]}_sample_{number}_kernel.py"
        text = completer.text(sample) if sample.verdict.speedup else None
        with writing(path):
            path.write_text(
                extract_code(text or sample.text) or "# The completion holds no ModelNew.\n", encoding="utf-8"
            )
    return len(numbers)


def _samples(run_dir: Path) -> Iterator[Sample]:
    return (sample for sample, _ in read_records(run_dir / "samples.jsonl", Sample))


def _pairs(run_dir: Path, criteria: Criteria, completer: Completer) -> dict[int, tuple[int, int]]:
    """The positions of (chosen, rejected), under each of the two. After turn 1, few siblings share a prompt."""
    tied = {
        (outcome.rollout, outcome.turn, episode): reward
        for outcome, _ in read_records(run_dir / "outcomes.jsonl", Outcome)
        for episode, reward in zip(outcome.episodes, outcome.tied_rewards, strict=False)
    }
    best: dict[bytes, tuple[float, int]] = {}
    worst: dict[bytes, tuple[float, int]] = {}
    for number, sample in enumerate(_samples(run_dir)):
        name = (sample.rollout, sample.turn, sample.episode)
        if (reward := tied.get(name, sample.reward)) is None or not criteria.covers(sample):
            continue
        if sample.steps and not sample.text:  # it ended in a call, so it has no answer to reject
            continue
        key, entry = _digest(sample.rollout, sample.messages), (reward, number)
        if criteria.teaches(sample) and completer.text(sample) is not None:
            best[key] = max(best.get(key, entry), entry)
        # Until its group's speeds are tied, a correct kernel may be behind by noise alone.
        if name in tied or sample.verdict.speedup is None:
            worst[key] = min(worst.get(key, entry), entry)
    pairs = [(best[key][1], worst[key][1]) for key in best if key in worst and best[key][0] > worst[key][0]]
    return {number: pair for pair in pairs for number in pair}


def _digest(*values: object) -> bytes:
    return hashlib.sha256(json.dumps(values).encode()).digest()


def _distinct(rows: Iterable[dict[str, Any]], *columns: str) -> Iterator[dict[str, Any]]:
    seen = set()
    for row in rows:
        if (key := _digest(*(row[column] for column in columns))) not in seen:
            seen.add(key)
            yield row


def _write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> int:
    """Leaves no file where there are no rows, since `datasets` cannot load an empty one."""
    count = 0
    with writing(path):
        with replacing(path) as file:
            for row in rows:
                file.write(json.dumps(row) + "\n")
                count += 1
        if not count:
            path.unlink()
    return count
