"""A run in progress, whichever command drives it.

Every sample is recorded when it is scored. Every training rollout that is begun ends in Outcomes, one for each group:
`collect` records that of a cancelled rollout, and its caller passes all others to `settle` once it has delivered them.
"""

import asyncio
import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kernelbench_env.engine.devices import build_workers
from kernelbench_env.engine.dispatch import ATTEMPTS
from kernelbench_env.errors import HostError
from kernelbench_env.inference.policy import Policy, SamplingError
from kernelbench_env.inference.replay import Replay
from kernelbench_env.inference.servers import InferenceServer
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.curriculum import Curriculum, ProblemPool
from kernelbench_env.rollout.groups import Group, make_groups
from kernelbench_env.rollout.growth import Growth
from kernelbench_env.rollout.pause import Pause
from kernelbench_env.rollout.player import Player, Rollout
from kernelbench_env.runs.evaluation import summarize
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.runs.monitor import Monitor, Progress
from kernelbench_env.runs.records import DropCause, Evaluation, Outcome, Sample
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import Status

logger = logging.getLogger(__name__)

_MEASURED = 256


@dataclass(eq=False)
class Run:
    config: Config
    scorer: Scorer
    policy: Policy
    context: Context
    train: ProblemPool
    held_out: ProblemPool
    curriculum: Curriculum
    folder: RunFolder
    monitor: Monitor
    servers: Sequence[InferenceServer] = ()
    step: int = 0
    progress: Progress = field(default_factory=lambda: Progress("steps"))
    group_seconds: float = math.inf
    """The age at which a cancelled group counts as timed out."""

    def __post_init__(self) -> None:
        self._player = Player(self.config, self.context, self.policy, self.scorer, self.folder, self.monitor)
        self._pause = Pause()
        earlier = self.folder.earlier.problem_sizes if self.folder.earlier else {}
        saved = {p.digest: self.replay.sizes(p.id) for p in self.train.problems} if self.replay else {}
        self._growth = Growth(self.scorer, self.config.env, saved | earlier)

    @property
    def replay(self) -> Replay | None:
        return self.policy if isinstance(self.policy, Replay) else None

    @property
    def workers(self) -> int:
        """Rollouts at a time."""
        env = self.config.env
        return (
            env.max_num_workers if env.max_num_workers > 0 else env.max_num_workers_per_node * len(self.config.servers)
        )

    def worst_group_seconds(self) -> float:
        """For each reply one slow request, then every sample in flight using up its deadlines, with its retry."""
        env = self.config.env
        samples = self.workers * env.group_size
        judges = self.scorer.device.count
        # This host's cores say nothing about a scorer elsewhere, and only Linux can be asked for them.
        builders = build_workers(env, judges) if env.scorer == "local" else env.build_workers or judges
        building = math.ceil(samples / builders) * env.build_timeout
        running = math.ceil(samples / judges) * env.run_timeout
        request = max(server.timeout for server in self.config.servers)
        return env.max_turns * env.replies_per_turn * (request + ATTEMPTS * (building + running))

    def rollouts_per_pass(self, problem: Problem, episodes: int) -> int:
        """One, or as many as it takes to replay all that was saved."""
        return self.replay.rollouts(problem.id, episodes) if self.replay else 1

    def _as_saved(self, rollout: Rollout) -> Rollout:
        """In a replay, it has only the episodes that are left for it."""
        if not self.replay:
            return rollout
        name = rollout.problem.id
        episodes = self.replay.episodes(name, rollout.draw, rollout.episodes)
        return replace(rollout, episodes=len(episodes), first_saved=episodes.start, sizes=self.replay.sizes(name))

    def fit_budget(self) -> None:
        """Says how much room the limits leave for completions, and leaves out the problems that have none.

        Tokenizing a whole corpus takes minutes, so all but the longest problems wait until they are drawn.
        """
        limit, owner = self.context.limit()
        if limit is None:
            return
        rooms = []
        for pool in (self.train, self.held_out):
            problems = sorted(pool.usable(), key=lambda problem: -len(problem.shown))
            rooms += [room for problem in problems[:_MEASURED] if (room := self._room(pool, problem)) > 0]
            if problems[_MEASURED:] and self._room(pool, problems[-1]) <= 0:
                pool.left_out |= {p.id: f"even the shortest problem's prompt fills {owner}" for p in pool.usable()}
        wanted = self.config.env.max_token_length
        if rooms and min(rooms) < wanted:
            logger.warning(
                f"As few as {min(rooms)} new tokens fit after a prompt, not the {wanted} of max_token_length, so "
                f"more completions will be cut off. Raise {owner} to {limit - min(rooms) + wanted + 1}."
            )

    def _room(self, pool: ProblemPool, problem: Problem) -> float:
        """The tokens that fit after its prompt. Without any, it is left out."""
        limit, owner = self.context.limit()
        if limit is None:
            return math.inf
        length = len(self.context.first(problem).tokens)
        if length >= limit:
            pool.leave_out(problem, f"its prompt of {length} tokens fills {owner}")
        return limit - length

    async def _admits(self, pool: ProblemPool, problem: Problem) -> bool:
        return problem.id not in pool.left_out and self._room(pool, problem) > 0 and await pool.admits(problem)

    def draw(self) -> Problem:
        self.train.require_any()
        return self.curriculum.draw(self.train.left_out)

    async def collect(self, problem: Problem) -> list[Group]:
        """The groups of one rollout of the problem, the dropped ones among them. Empty if it is left out."""
        return self.vetted(await self.play(problem))

    def vetted(self, groups: Sequence[Group]) -> list[Group]:
        return [group.vetted(self.config.env, self.context.trainer_tokens) for group in groups]

    async def play(self, problem: Problem) -> list[Group]:
        """As `collect`, but groups without a signal, or too long for the trainer, are not yet dropped."""
        started, env = time.monotonic(), self.config.env
        draw = self.curriculum.number(problem.id)
        rollout = Rollout(uuid.uuid4().hex, problem, draw, "train", self.step, env.group_size, env.temperature)

        def lost(cause: DropCause) -> list[Group]:
            return [Group(Outcome(rollout=rollout.id, problem=problem.id, draw=draw, dropped=cause))]

        try:
            await self._pause.wait()
            if not await self._admits(self.train, problem):
                if reason := self.train.unaudited.get(problem.id):
                    self._pause.note([reason], 1)
                    self.curriculum.postpone(problem.id, draw)
                return []
            rollout = replace(rollout, sizes=await self._growth.sizes(problem))
            if rollout.sizes and self._room(self.train, rollout.posed) <= 0:
                return []
            episodes = await self._player.play(self._as_saved(rollout))
            verdicts = [attempt.sample.verdict for episode in episodes for attempt in episode]
            self._pause.note([v.feedback for v in verdicts if v.status is Status.UNSCORED], len(verdicts))
            return await make_groups(episodes, draw, env)
        except asyncio.CancelledError:
            late = time.monotonic() - started >= self.group_seconds - 1  # Atropos's clock starts a moment earlier
            with suppress(HostError):  # the folder fails every later write too, so this is not missed
                self.settle(lost(DropCause.TIMED_OUT if late else DropCause.CANCELLED))
            raise
        except SamplingError:
            return lost(DropCause.SERVER_ERROR)

    def settle(self, groups: Sequence[Group]) -> None:
        self.folder.add_groups([(group.outcome, group.data) for group in groups])
        for group in groups:
            self.curriculum.learn(group.outcome)
            self.monitor.add_group(group.outcome, group.samples)

    def report(self, extra: dict[str, float] | None = None) -> None:
        metrics = {f"scorer/{name}": value for name, value in self.scorer.metrics().items()}
        metrics["problems/left_out"] = len(self.train.left_out)
        if self.config.env.curriculum and (weights := [self.curriculum.weight(p.id) for p in self.train.usable()]):
            metrics["problems/mean_weight"] = sum(weights) / len(weights)
        self.monitor.report(self.step, metrics | (extra or {}))

    async def evaluate(
        self, earlier: Sequence[Sample] = (), progress: Progress | None = None, step: int | None = None
    ) -> Evaluation:
        """One pass over the held-out problems. `earlier` has the whole rollouts of a pass that was interrupted."""
        env, model = self.config.env, self.policy.model or None  # one adapter for the whole pass
        step = self.step if step is None else step
        samples = await self._without_gaps(earlier)
        refused: dict[str, str] = {}
        done = Counter(problem for problem, _ in {(sample.problem, sample.rollout) for sample in earlier})

        async def play(problem: Problem) -> None:
            for draw in range(done[problem.id], self.rollouts_per_pass(problem, env.eval_episodes)):
                if not await self._admits(self.held_out, problem):
                    return
                sampling = env.eval_episodes, env.temperature_of("eval"), model
                rollout = Rollout(uuid.uuid4().hex, problem, draw, "eval", step, *sampling)
                episodes = await self._player.play(self._as_saved(rollout))
                samples.extend(attempt.sample for episode in episodes for attempt in episode)

        async def work(waiting: Iterator[Problem]) -> None:
            for problem in waiting:
                try:
                    await play(problem)
                except SamplingError as error:
                    refused[problem.id] = f"the inference server failed: {error}"
                if progress and not done[problem.id] and problem.id not in self.held_out.unaudited:
                    progress.done += 1

        waiting = iter(self.held_out.problems)
        for _ in range(2):
            await run_all(work(waiting) for _ in range(env.max_eval_workers))
            waiting = iter([problem for problem in self.held_out.problems if problem.id in self.held_out.unaudited])
        evaluation = summarize(samples, self.held_out.reasons() | refused, step).model_copy(
            update={"model": model, "unfinished": sorted({*self.held_out.unaudited, *refused})}
        )
        self.folder.add_evaluation(evaluation)
        self.monitor.report_evaluation(evaluation)
        return evaluation

    async def _without_gaps(self, earlier: Sequence[Sample]) -> list[Sample]:
        """Scores the same completions again. New ones in their place would be a sample of another kind."""
        samples, problems = list(earlier), {problem.id: problem for problem in self.held_out.problems}
        scored: list[Sample] = []

        async def fill(index: int) -> None:
            sample = await self._player.rescore(samples[index], problems[samples[index].problem])
            if sample.verdict.status is not Status.UNSCORED:
                samples[index] = sample
                scored.append(sample)
                self.monitor.statuses -= Counter([Status.UNSCORED])
                self.monitor.add_sample(sample)

        try:
            await run_all(fill(n) for n, sample in enumerate(earlier) if sample.verdict.status is Status.UNSCORED)
        finally:
            self.folder.replace_samples(scored)
        return samples
