"""A run in progress, whichever command drives it.

Every sample is recorded when it is scored. Every training group that is begun ends in exactly one Outcome: `collect`
records those that it drops, and its caller passes the others to `settle` once it has delivered them.
"""

import asyncio
import logging
import math
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from kernelbench_env import rewards
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.groups import Attempt, Group, make_group
from kernelbench_env.rollout.policy import Completion, Policy, Prompt, Sampling, SamplingError
from kernelbench_env.rollout.pool import ProblemPool
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.rollout.tokenizer import ChatTokenizer
from kernelbench_env.runs.evaluation import summarize
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.runs.monitor import Monitor
from kernelbench_env.runs.records import DropCause, Evaluation, Outcome, Phase, Sample
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config
from kernelbench_env.tasks import run_all

logger = logging.getLogger(__name__)

_MAX_REFUSALS_IN_A_ROW = 20
_SCORING_ATTEMPTS = 2


@dataclass(eq=False)
class Run:
    config: Config
    scorer: Scorer
    policy: Policy
    tokenizer: ChatTokenizer
    prompts: Prompts
    train: ProblemPool
    held_out: ProblemPool
    folder: RunFolder
    monitor: Monitor
    step: int = 0
    sequence_limit: int | None = None
    """The longest sequence that the trainer takes."""
    group_seconds: float = math.inf
    """The age at which a cancelled group counts as timed out."""
    _refusals: int = 0

    @property
    def workers(self) -> int:
        """Groups at a time."""
        env = self.config.env
        return (
            env.max_num_workers if env.max_num_workers > 0 else env.max_num_workers_per_node * len(self.config.servers)
        )

    def worst_group_seconds(self) -> float:
        """One slow request, then every sample in flight using up its deadlines, with its retry, ahead of this group."""
        env = self.config.env
        samples = self.workers * env.group_size
        builders = env.build_workers or max(1, len(os.sched_getaffinity(0)) - 2 * self.scorer.device.count)
        building = math.ceil(samples / builders) * env.build_timeout
        running = math.ceil(samples / self.scorer.device.count) * env.run_timeout
        return max(server.timeout for server in self.config.servers) + _SCORING_ATTEMPTS * (building + running)

    def fit_budget(self) -> None:
        """Says how much room the limits leave for completions, and leaves out the problems that have none."""
        limit, owner = self._limit()
        if limit is None:
            return
        rooms = []
        for pool in (self.train, self.held_out):
            for problem in pool.problems:
                length = len(self._prompt(problem).tokens)
                if length < limit:
                    rooms.append(limit - length)
                else:
                    pool.leave_out(problem, f"its prompt of {length} tokens fills {owner}")
        wanted = self.config.env.max_token_length
        if rooms and min(rooms) < wanted:
            logger.warning(
                f"As few as {min(rooms)} new tokens fit after a prompt, not the {wanted} of max_token_length, so "
                f"more completions will be cut off. Raise {owner} to {limit - min(rooms) + wanted + 1}."
            )

    async def collect(self, problem: Problem) -> list[Group]:
        """The groups to train on from one rollout of the problem. Empty if it is left out or they are dropped."""
        started, rollout = time.monotonic(), uuid.uuid4().hex
        env = self.config.env

        def lost(cause: DropCause) -> Group:
            return Group(Outcome(rollout=rollout, problem=problem.id, dropped=cause))

        try:
            if not await self.train.admits(problem):
                return []
            attempts = await self._attempts(problem, rollout, "train", env.group_size, env.temperature)
        except asyncio.CancelledError:
            late = time.monotonic() - started >= self.group_seconds - 1  # Atropos's clock starts a moment earlier
            self.settle(lost(DropCause.TIMED_OUT if late else DropCause.CANCELLED))
            raise
        except SamplingError:
            self.settle(lost(DropCause.SERVER_ERROR))
            return []
        group = make_group(attempts, env, self.sequence_limit)
        if group.outcome.dropped:
            self.settle(group)
            return []
        return [group]

    def settle(self, group: Group) -> None:
        if group.data:
            self.folder.add_group(group.outcome, group.data)
        self.folder.add_outcome(group.outcome)
        self.monitor.add_group(group.outcome, group.samples)

    def report(self, extra: dict[str, float] | None = None) -> None:
        metrics = {f"scorer/{name}": value for name, value in self.scorer.metrics().items()}
        self.monitor.report(self.step, {**metrics, "problems/left_out": len(self.train.left_out), **(extra or {})})

    async def evaluate(self, on_problem: Callable[[], None] = lambda: None) -> Evaluation:
        env, step = self.config.env, self.step
        count = env.eval_samples or env.group_size
        temperature = env.temperature if env.eval_temperature is None else env.eval_temperature
        samples: list[Sample] = []
        refused: dict[str, str] = {}
        waiting = iter(self.held_out.problems)

        async def work() -> None:
            for problem in waiting:
                try:
                    if await self.held_out.admits(problem):
                        attempts = await self._attempts(problem, uuid.uuid4().hex, "eval", count, temperature)
                        samples.extend(attempt.sample for attempt in attempts)
                except SamplingError as error:
                    refused[problem.id] = f"the inference server failed: {error}"
                on_problem()

        await run_all(work() for _ in range(env.max_eval_workers))
        evaluation = summarize(samples, self.held_out.left_out | refused, step)
        self.folder.add_evaluation(evaluation)
        self.monitor.report_evaluation(evaluation)
        return evaluation

    def _limit(self) -> tuple[int | None, str]:
        context = self.policy.context_tokens
        if self.sequence_limit and not (context and context < self.sequence_limit):
            return self.sequence_limit, "the trainer's sequence limit"
        return context, "the inference server's context"

    def _prompt(self, problem: Problem) -> Prompt:
        messages = self.prompts.messages(problem)
        env = self.config.env
        if env.thinking_mode and env.custom_thinking_prompt:
            system = [env.custom_thinking_prompt, *(m["content"] for m in messages if m["role"] == "system")]
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": "\n\n".join(system)}, *others]
        return self.tokenizer.prompt(problem.id, messages)

    async def _sample(self, prompt: Prompt, count: int, temperature: float) -> list[Completion]:
        limit, _ = self._limit()
        budget = self.config.env.max_token_length
        budget = min(budget, limit - len(prompt.tokens)) if limit else budget
        try:
            completions = await self.policy.sample(prompt, count, Sampling(budget, temperature, self.config.env.top_p))
        except SamplingError as error:
            logger.warning("The inference server failed on %s: %s", prompt.problem_id, error)
            self._refusals += 1
            if self._refusals >= _MAX_REFUSALS_IN_A_ROW:
                raise HostError(f"The inference server failed {self._refusals} groups in a row: {error}") from None
            raise
        self._refusals = 0
        return completions

    async def _attempts(
        self, problem: Problem, rollout: str, phase: Phase, count: int, temperature: float
    ) -> list[Attempt]:
        step, prompt = self.step, self._prompt(problem)

        async def attempt(episode: int, completion: Completion) -> Attempt:
            verdict = await self.scorer.score(problem, completion.text)
            sample = Sample(
                rollout=rollout,
                episode=episode,
                phase=phase,
                step=step,
                problem=problem.id,
                problem_name=problem.name,
                problem_digest=problem.digest,
                level=problem.level,
                messages=prompt.messages,
                text=completion.text,
                prompt_tokens=len(prompt.tokens),
                completion_tokens=len(completion.tokens),
                cut_off=completion.cut_off,
                verdict=verdict,
                reward=rewards.reward(verdict, self.config.env),
            )
            self.folder.add_sample(sample)
            if phase == "train":
                self.monitor.add_sample(sample)
            return Attempt(prompt, completion, sample)

        completions = await self._sample(prompt, count, temperature)
        return await run_all(attempt(episode, completion) for episode, completion in enumerate(completions))
