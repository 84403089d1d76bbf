"""A dataset and a `compute_score` for verl. verl itself is not imported.

verl asks for one sample's score at a time, from several worker processes, and has no way to skip a sample. So speeds
are not tied, and a sample without a reward gets the mean of its problem's latest rewards in this process, once the
calls beside it have finished.
"""

import functools
import json
import statistics
import threading
from collections import Counter, defaultdict, deque
from typing import TYPE_CHECKING, Any

from kernelbench_env.errors import InputError
from kernelbench_env.integrations.grader import BlockingGrader, Grade
from kernelbench_env.integrations.workers import read_problem, require_shared
from kernelbench_env.problem import Problem
from kernelbench_env.verdict import Status

if TYPE_CHECKING:
    from datasets import Dataset

_FROM_VERL = ("reward_router_address", "reward_model_tokenizer")
_opening = threading.Lock()


def make_dataset(grader: BlockingGrader, held_out: bool = False) -> "Dataset":
    """Rows in verl's layout for the problems that pass the audit. Each holds its problem, so workers load none."""
    from datasets import Dataset

    rows = [
        {
            "data_source": "kernelbench-env",
            "prompt": grader.messages(problem),
            "reward_model": {"style": "rule", "ground_truth": problem.model_dump_json()},
            "extra_info": {"index": index, "problem": problem.id},
        }
        for index, problem in enumerate(grader.problems(held_out))
    ]
    return Dataset.from_list(rows)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Any = None,
    *,
    reasoning_opened: bool = False,
    **arguments: Any,
) -> dict[str, float]:
    """verl's `reward_kwargs` arrive as `arguments`: `config`, and any of the `env:` keys.

    verl passes neither tokens nor the prompt, so `reasoning_opened` has to say that the chat template opens reasoning.
    """
    if ((extra_info or {}).get("num_turns") or 0) > 2:  # verl counts both speakers
        raise InputError("compute_score cannot tell the model's text from a tool's. For turns, use the agent loop.")
    settings = {name: value for name, value in arguments.items() if name not in _FROM_VERL}
    problem = read_problem(ground_truth)
    with _opening:
        worker = _worker(json.dumps(settings, sort_keys=True, default=str))
    grade, score = worker.score(problem, ("<think>" if reasoning_opened else "") + solution_str)
    return {
        "score": score,
        "acc": float(grade.verdict.status is Status.CORRECT),
        "speedup": grade.verdict.speedup or 0.0,
        "unscored": float(grade.reward is None),
    }


class _Worker:
    def __init__(self, grader: BlockingGrader) -> None:
        self._grader = grader
        self._latest: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=grader.settings.group_size))
        self._running: Counter[str] = Counter()
        self._changed = threading.Condition()

    def score(self, problem: Problem, completion: str) -> tuple[Grade, float]:
        with self._changed:
            self._running[problem.digest] += 1
        reward = None
        try:
            [grade] = self._grader.grade_group(problem, [completion])
            reward = grade.reward
        finally:
            with self._changed:
                self._running[problem.digest] -= 1
                if reward is not None:
                    self._latest[problem.digest].append(reward)
                self._changed.notify_all()
        if reward is None:
            with self._changed:
                self._changed.wait_for(lambda: not self._running[problem.digest])
                reward = statistics.mean(self._latest[problem.digest] or [0.0])
        return grade, reward


@functools.cache
def _worker(settings: str) -> _Worker:
    """Lasts as long as the process, since verl never says that it is done."""
    grader = BlockingGrader(**json.loads(settings))
    require_shared(grader.settings, "reward_kwargs.scorer")
    if grader.settings.tools:
        raise InputError("compute_score cannot answer tool calls. For tools, use the agent loop.")
    return _Worker(grader.__enter__())
