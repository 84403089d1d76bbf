"""Saved answers in place of a model."""

import math
from dataclasses import replace

from kernelbench_env.inference.policy import Completion, Prompt, Sampling
from kernelbench_env.inference.saved import Answer, Saved
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.runs.records import Sample
from kernelbench_env.runs.tool_calls import Call
from kernelbench_env.sizes import Literals
from kernelbench_env.verdict import Status, Verdict


class Replay:
    """One pass gives each answer once: a problem's last rollout may be small, and an episode ends with its turns."""

    context_tokens = None
    model = ""
    requests = 0

    def __init__(self, saved: Saved, tokenizer: ChatTokenizer, with_verdicts: bool) -> None:
        self._episodes = saved.episodes
        self._tokenizer = tokenizer
        self._with_verdicts = with_verdicts

    def rollouts(self, problem_id: str, size: int) -> int:
        """How many one pass takes."""
        return math.ceil(len(self._episodes.get(problem_id, ())) / size)

    def episodes(self, problem_id: str, draw: int, size: int) -> range:
        """Those of one rollout. Draws past the end begin another pass."""
        return range(len(self._episodes[problem_id]))[draw % self.rollouts(problem_id, size) * size :][:size]

    def sizes(self, problem_id: str) -> Literals:
        """The sizes that the answers were written for."""
        return next((episode[0].problem_sizes for episode in self._episodes.get(problem_id, ())), {})

    async def sample(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        completions = []
        for episode in self._episodes[prompt.problem_id][prompt.episode : prompt.episode + count]:
            answer = episode[prompt.turn - 1]
            if prompt.tools and prompt.steps < len(answer.steps):
                step = answer.steps[prompt.steps]
                calls = tuple(call.model_copy(update={"verdict": self._kept(call)}) for call in step.calls)
                completion = replace(self._tokenizer.from_text(prompt, step.text, False), calls=calls)
            else:
                completion = self._tokenizer.from_text(prompt, answer.text, answer.cut_off)
                completion = replace(completion, calls=(), verdict=self._kept(answer))
            last = prompt.turn == len(episode)
            completions.append(replace(completion, model=answer.model or "", file=answer.file, last=last))
        return completions

    def _kept(self, saved: Answer | Call) -> Verdict | None:
        verdict = saved.verdict if self._with_verdicts and isinstance(saved, Sample | Call) else None
        return verdict if verdict and verdict.status is not Status.UNSCORED else None
