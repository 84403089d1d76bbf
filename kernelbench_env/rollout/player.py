"""Plays the episodes of a rollout against a policy, and records each turn.

Episodes share their first request and then go at their own pace, so a slow build holds up only its own.
"""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernelbench_env.errors import HostError
from kernelbench_env.inference.policy import Completion, Policy, Prompt, Sampling, SamplingError
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.episode import Episode, graded
from kernelbench_env.rollout.groups import Attempt
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.runs.monitor import Monitor
from kernelbench_env.runs.records import Phase, Sample
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config
from kernelbench_env.sizes import Literals, resized
from kernelbench_env.system.tasks import run_all

logger = logging.getLogger(__name__)

_MAX_REFUSALS_IN_A_ROW = 20


@dataclass(frozen=True)
class Rollout:
    id: str
    problem: Problem
    draw: int
    phase: Phase
    step: int
    episodes: int
    temperature: float
    model: str | None = None
    sizes: Literals = field(default_factory=dict)
    first_saved: int = 0
    """Where it begins among a replay's episodes of the problem."""

    @cached_property
    def posed(self) -> Problem:
        """The problem at the sizes that are shown and graded."""
        return resized(self.problem, self.sizes)


@dataclass
class Player:
    config: Config
    context: Context
    policy: Policy
    scorer: Scorer
    folder: RunFolder
    monitor: Monitor
    _refusals: int = 0

    async def play(self, rollout: Rollout) -> list[list[Attempt]]:
        """Each episode's turns. Raises SamplingError if the server refuses any of them."""
        first = replace(self.context.first(rollout.posed), episode=rollout.first_saved)
        completions = await self._sample(first, rollout.episodes, rollout)
        return await run_all(self._episode(rollout, n, first, completion) for n, completion in enumerate(completions))

    async def _episode(self, rollout: Rollout, number: int, first: Prompt, completion: Completion) -> list[Attempt]:
        problem, attempts = rollout.posed, []
        first = replace(first, episode=first.episode + number)
        episode = Episode(problem, first, self.context, self.scorer, self.config)
        while True:
            while not (turn := await episode.step(completion)):
                [completion] = await self._sample(episode.prompt, 1, rollout)
            sample = Sample(
                rollout=rollout.id,
                turn=turn.prompt.turn,
                episode=number,
                episodes=rollout.episodes,
                phase=rollout.phase,
                step=rollout.step,
                model=completion.model or None,
                problem=problem.id,
                problem_name=problem.name,
                problem_digest=rollout.problem.digest,
                problem_sizes=rollout.sizes,
                level=problem.level,
                messages=turn.prompt.messages,
                tools=bool(turn.prompt.tools),
                steps=list(turn.steps),
                text=turn.completion.text,
                file=completion.file,
                prompt_tokens=len(turn.prompt.tokens),
                completion_tokens=turn.length,
                cut_off=turn.completion.cut_off,
                final=episode.done,
                verdict=turn.verdict,
                reward=turn.earned,
            )
            self.folder.add_sample(sample)
            self.monitor.add_sample(sample)
            attempts.append(Attempt(turn, sample))
            if episode.done:
                return attempts
            [completion] = await self._sample(episode.prompt, 1, rollout)

    async def rescore(self, sample: Sample, problem: Problem) -> Sample:
        problem, prompt = resized(problem, sample.problem_sizes), Prompt(problem.id, [], [], turn=sample.turn)
        turn = await graded(self.scorer, self.config, problem, prompt, sample.text, sample.completion_tokens)
        return sample.model_copy(update={"verdict": turn.verdict, "reward": turn.earned})

    async def _sample(self, prompt: Prompt, count: int, rollout: Rollout) -> list[Completion]:
        env = self.config.env
        sampling = Sampling(self.context.budget(prompt), rollout.temperature, env.top_p, env.top_k, rollout.model)
        try:
            completions = await self.policy.sample(prompt, count, sampling)
        except SamplingError as error:
            logger.warning("The inference server failed on %s: %s", prompt.problem_id, error)
            self._refusals += 1
            if self._refusals >= _MAX_REFUSALS_IN_A_ROW:
                raise HostError(f"The inference server failed {self._refusals} groups in a row: {error}") from None
            raise
        self._refusals = 0
        self.monitor.tokens.add(sum(len(completion.tokens) for completion in completions))
        return completions
