"""The Atropos environment: a thin adapter between Atropos's loop and a Run."""

import asyncio
import importlib
import logging
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import tenacity
from atroposlib.envs.base import BaseEnv, BaseEnvConfig
from atroposlib.envs.server_handling.server_baseline import APIServerConfig

from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.inference.checks import WeightWatch
from kernelbench_env.inference.connection import base_and_key
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.bundled_trainer import BundledTrainer
from kernelbench_env.rollout.edits import reconciled, rows_of
from kernelbench_env.rollout.groups import Group
from kernelbench_env.rollout.offline import Hooks
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.startup import open_run
from kernelbench_env.rollout.trainer_api import API_ERRORS, TrainerApi
from kernelbench_env.runs.monitor import Progress
from kernelbench_env.runs.records import DropCause, Sample
from kernelbench_env.settings import Config, EnvSettings, ServerSettings
from kernelbench_env.settings.urls import without_credentials
from kernelbench_env.system.tasks import run_all

logger = logging.getLogger(__name__)

# Atropos sets this logger to DEBUG, and writes to it ten times a second.
logging.getLogger("atroposlib.envs.base").setLevel(logging.WARNING)

_POLL_SECONDS = 0.5
_SEND_ATTEMPTS = 3
# The methods that Atropos environments override, with the commands that call each.
_HOOKS = {
    "collect_trajectory": (),
    "collect_trajectories": ("serve", "process"),
    "postprocess_histories": ("serve", "process"),
    "get_next_item": ("serve", "process"),
    "evaluate": ("serve",),
    "wandb_log": ("serve",),
}


@dataclass
class _Trip:
    """One item's way through the hooks, which a subclass may have put its own code around."""

    played: list[Group] = field(default_factory=list)
    recorded_by_caller: bool = True
    unsent: bool = False


_trip: ContextVar[_Trip] = ContextVar("trip")


class KernelBenchEnvConfig(EnvSettings, BaseEnvConfig):
    """EnvSettings, as the type that Atropos asks for."""


class KernelBenchEnv(BaseEnv):
    """Run it with `cli()`, or with `await env.env_manager()`: cancelling that stops every rollout and the scorer.

    docs/extending.md shows what a subclass can change.
    """

    name = "kernelbench"
    env_config_cls: type[KernelBenchEnvConfig] = KernelBenchEnvConfig
    eval_runner: asyncio.Task[None] | None
    curr_step: int
    items_sent_this_step: int

    def __init__(
        self,
        config: EnvSettings,
        server_configs: Sequence[ServerSettings | APIServerConfig],
        slurm: bool = False,
        testing: bool = False,
        *,
        view: Callable[[Run], AbstractAsyncContextManager[None]] | None = None,
    ) -> None:
        if slurm or testing:
            raise InputError("slurm and testing are not supported. List the servers, or use the replay setting.")
        servers = list(map(ServerSettings.of, server_configs))
        own = config if isinstance(config, BaseEnvConfig) else self.env_config_cls(**dict(config))
        self._config = Config(own, servers)
        self.view = view
        self.bundled_trainer: BundledTrainer | None = None
        self._command = "serve"
        self._watching: asyncio.Task[Any] | None = None
        self._following: asyncio.Task[None] | None = None
        self._steps_are_the_trainers = False
        self._api = TrainerApi(config.rollout_server_url)
        self._polling = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._rollouts: set[asyncio.Task[Any]] = set()
        self._failure: Exception | None = None

        # Atropos would load a tokenizer here, which may depend on what the server says, and take over the groups' file.
        # Its clients are only for subclasses: they lose the sampled token ids.
        self._clients = [
            APIServerConfig(base_url=url, api_key=key, health_check=False) for url, key in map(base_and_key, servers)
        ]
        with tempfile.TemporaryDirectory() as folder:
            byte_tokenizer().save_pretrained(folder)
            super().__init__(
                own.model_copy(update={"tokenizer_name": folder, "data_path_to_save_groups": None}), self._clients
            )
        self.config = own  # its eval_handling is text, which Atropos takes for NONE; see get_next_item

    @classmethod
    def config_init(cls) -> tuple[KernelBenchEnvConfig, list[ServerSettings]]:
        return cls.env_config_cls(), [ServerSettings()]

    @classmethod
    def cli(cls) -> None:
        """This package's command line, for this class. Atropos's would print the API key and ignore mistyped keys."""
        env, servers = cls.config_init()
        if not isinstance(env, cls.env_config_cls):
            env = cls.env_config_cls(**{name: getattr(env, name) for name in env.model_fields_set})
        defaults = Config(env, [*map(ServerSettings.of, servers if isinstance(servers, list) else [servers])])
        sys.exit(importlib.import_module("kernelbench_env.cli").main(environment=cls, defaults=defaults))

    def samples(self, group: Mapping[str, Any]) -> list[Sample]:
        """The record of each row of a group, with its `text` and `verdict`. For use while the group is collected."""
        rows = rows_of(group, _trip.get(_Trip()).played)
        if not all(rows):
            raise InputError("samples() knows a row by its tokens, so call it in the hook, before changing them.")
        return [row.sample for row in rows if row]

    async def env_manager(self) -> None:
        try:
            async with self._stack:
                await super().env_manager()
                if last := self._following or self.eval_runner:
                    await last
                if self._failure:
                    raise self._failure
        except API_ERRORS as error:
            raise HostError(
                f"The Atropos API at {self._api.shown} does not answer. "
                "Start it with `run-api`, or set --env.rollout_server_url."
            ) from error

    @asynccontextmanager
    async def without_trainer(self, command: str) -> AsyncIterator[tuple[Run, Hooks]]:
        """What `process` and `evaluate` run for a subclass."""
        self._command = command
        draws = self._overrides("get_next_item")
        if draws and command == "process" and self.config.total_steps == -1:
            raise InputError(f"{type(self).__name__} draws its own problems, so `process` needs --env.total_steps.")
        async with self._stack:
            await self.setup()
            self._require_set_up()
            yield self._run, Hooks(self._collect, self._draw)

    async def setup(self) -> None:
        for name, commands in _HOOKS.items():
            if self._overrides(name) and self._command not in commands:
                logger.warning("`%s` does not call %s.%s.", self._command, type(self).__name__, name)
        if self._command == "serve":
            await self._api.call("GET", "/info")
        # Atropos calls cleanup() after every rollout and never at the end, so the run is closed by env_manager.
        self._run = await self._stack.enter_async_context(open_run(self._config, self._command))
        assert self._run.context.tokenizer
        self.tokenizer = self._run.context.tokenizer.backend
        self._name_models()
        if self._command != "serve":
            return
        if self.view:
            await self._stack.enter_async_context(self.view(self._run))
        self._stack.push_async_callback(self._wind_down)
        self._watches = [WeightWatch(server, self.config) for server in self._run.servers]
        if self.config.worker_timeout is None:
            self.config.worker_timeout = self._run.worst_group_seconds()
        if self.config.worker_timeout > 0:
            self._run.group_seconds = self.config.worker_timeout

    def _name_models(self) -> None:
        """Or a subclass that asks `self.server` would get the frozen base model."""
        for theirs, ours in zip(self._clients, self._run.servers, strict=False):
            theirs.model_name = ours.models.newest

    def _require_set_up(self) -> None:
        if not hasattr(self, "_run"):
            raise InputError(f"{type(self).__name__}.setup must call `await super().setup()`.")

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(KernelBenchEnv, name)

    async def setup_wandb(self) -> None:
        self._require_set_up()
        logger.info("Waiting for the trainer to ask for its first batch.")
        trainer = await self._until("GET", "/wandb_info", None, lambda answer: answer["project"] is not None)
        self._run.monitor.start_wandb(trainer["project"], trainer["group"])

    async def _register_env(self) -> dict[str, Any]:
        env = self.config
        body = {
            "max_token_length": env.max_token_length,
            "desired_name": env.wandb_name,
            "weight": env.inference_weight,
            "min_batch_allocation": env.min_batch_allocation,
            "group_size": env.group_size,
        }
        answer: dict[str, Any] = await self._until("POST", "/register-env", body, lambda a: a["status"] == "success")
        self._steps_are_the_trainers |= env.total_steps == -1
        if self._steps_are_the_trainers:
            env.total_steps = sys.maxsize if answer["num_steps"] == -1 else answer["num_steps"]
        return answer

    async def get_server_info(self) -> None:
        trainer = await self._until("GET", "/info", None, lambda answer: True)
        if trainer["batch_size"] != -1:
            self.config.batch_size = trainer["batch_size"]
        self.max_token_len = trainer["max_token_len"]
        batch, group, steps = self.config.batch_size, self.config.group_size, self.config.total_steps
        if batch < group or batch % group:
            raise InputError(f"env.group_size ({group}) must divide the trainer's batch size ({batch}).")
        self._run.step = self.curr_step
        self._run.progress = Progress("steps", self.curr_step, None if steps == sys.maxsize else steps)
        # Atropos drops a sequence that reaches the limit.
        self._run.context.trainer_tokens = self.max_token_len - 1 if self.max_token_len > 0 else None
        self._run.fit_budget()
        self._run.train.require_any()
        for server in self._run.servers:
            await server.follow(under_way=self.curr_step > 0)
        logger.info("Serving groups of %d for batches of %d.", group, batch)

    async def get_status(self) -> None:
        """Returns once the API answers and knows this environment, which a restarted one must be told of again."""
        self.max_num_workers = self._run.workers
        waited = False
        async with self._polling:
            while True:
                try:
                    self.status_dict = await self._api.call("GET", "/status-env", {"env_id": self.env_id})
                    break
                except API_ERRORS as error:
                    if not waited:
                        logger.warning("Waiting for the Atropos API at %s, and for its trainer.", self._api.shown)
                    waited = True
                    await asyncio.sleep(_POLL_SECONDS)
                    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ClientResponseError):
                        await self.register_env()
                        await self.get_server_info()
        if trainer := self.bundled_trainer:
            self.status_dict = trainer.corrected(self.status_dict, self.config.batch_size // self.config.group_size)
        if waited:
            logger.info("The Atropos API is back.")

    def load_checkpoint(self) -> None:
        """The run folder holds the state. Atropos's checkpoints are per registration, so a restart misses them."""

    def save_checkpoint(self, step: int, data: Any = None) -> None:
        """See load_checkpoint."""

    async def get_next_item(self) -> Problem | None:
        env = self.config
        if self.eval_runner and not self.eval_runner.done():
            share = {"NONE": 1, "LIMIT_TRAIN": env.eval_limit_ratio, "STOP_TRAIN": 0}[env.eval_handling]
            if len(self.workers) >= int(share * self._run.workers):
                return None
        return self._run.draw()

    async def collect_trajectories(self, item: Problem) -> tuple[list[dict[str, Any]] | None, list[Problem]]:
        """Plays one rollout, and gives a group for each turn."""
        groups = await self._run.play(item)
        if not (trip := _trip.get(None)) or not trip.recorded_by_caller:  # a program is calling it by itself
            _trip.set(trip := _Trip(recorded_by_caller=False))
            self._run.settle(groups := self._run.vetted(groups))
        trip.played += groups
        return [group.data for group in groups if group.data] or None, []

    async def _draw(self) -> Problem:
        while not self.backlog:
            if (item := await self.get_next_item()) is not None:
                return item
            await asyncio.sleep(_POLL_SECONDS)
        problem: Problem = self.backlog.pop()
        return problem

    async def _collect(self, item: Problem) -> list[Group]:
        """A rollout's groups, as the hooks leave them. The caller settles them, unless this is cancelled."""
        _trip.set(trip := _Trip())
        try:
            data, backlog = await self.collect_trajectories(item)
            self.backlog += backlog
            data = data and await self.postprocess_histories(data)
        except asyncio.CancelledError:
            with suppress(HostError):  # the folder fails every later write too, so this is not missed
                self._run.settle([group.dropped(DropCause.CANCELLED) for group in trip.played])
            raise
        # A subclass's item may be anything, and it may have made its groups without playing a problem.
        problem = trip.played[0].outcome.problem if trip.played else str(getattr(item, "id", type(item).__name__))
        return self._run.vetted(reconciled(trip.played, data or None, problem, self.config.group_size))

    async def handle_env(self, item_uuid: str) -> list[dict[str, Any]] | None:
        """Atropos's own would log a failure and go on for ever."""
        if task := asyncio.current_task():
            self._rollouts.add(task)
            task.add_done_callback(self._rollouts.discard)
        started, item = time.time(), self.running_items[item_uuid]["item"]
        try:
            groups = await self._collect(item)
            self.running_items.pop(item_uuid, None)
            data = [group.data for group in groups if group.data]
            for durations in self.task_duration, self.succeeded_task_duration if data else self.failed_task_duration:
                durations.append(time.time() - started)
            await self._send(groups, item)
            await self.cleanup()
        except Exception as error:
            self._failure = self._failure or error
            return None
        return data or None

    async def _send(self, groups: list[Group], item: Problem) -> None:
        lost: DropCause | None = DropCause.SEND_FAILED
        try:
            await self.handle_send_to_api([group.data for group in groups if group.data], item)
            lost = lost if _trip.get().unsent else None
        except asyncio.CancelledError:
            lost = DropCause.CANCELLED
            # Atropos takes a cancelled rollout up again only if it had not yet been collected.
            for group in groups:
                if group.data and group.outcome.turn == 1 and not group.outcome.extra:
                    self._run.curriculum.release(group.outcome.problem)
            raise
        finally:
            self._run.settle([group.dropped(lost) if lost and group.data else group for group in groups])

    async def _send_scored_data_to_api(self, scored_data: list[dict[str, Any]] | dict[str, Any]) -> None:
        try:
            await self._deliver(scored_data if isinstance(scored_data, list) else [scored_data])
        except Exception as error:
            _trip.get(_Trip()).unsent = True
            if isinstance(error, API_ERRORS):
                logger.warning("The Atropos API did not take a group: %s", without_credentials(str(error)))
            else:
                self._failure = self._failure or error

    async def _deliver(self, scored_data: list[dict[str, Any]]) -> None:
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(API_ERRORS),
            stop=tenacity.stop_after_attempt(_SEND_ATTEMPTS),
            reraise=True,
        ):
            # An API that gets data before its trainer has registered never sets itself up, so ask it first.
            await self.get_status()
            with attempt:
                await self._api.send([data | {"env_id": self.env_id} for data in scored_data])

    async def env_step_checks(self) -> None:
        """Atropos's own compares remainders, so it misses an interval of 1, and any jump of a whole interval."""
        if self._failure:
            raise self._failure
        before, step = self.curr_step, self.status_dict["current_step"]
        self.curr_step = self._run.step = self._run.progress.done = step
        self._name_models()

        def passed(every: int) -> bool:
            return every > 0 and step // every > before // every

        if trainer := self.bundled_trainer:
            self._following = self._following or asyncio.create_task(self._follow(trainer))
            if trainer.supplied:
                self.config.total_steps = -1  # which ends Atropos's loop
        elif passed(self.config.steps_per_eval) and (self.eval_runner is None or self.eval_runner.done()):
            self.eval_runner = asyncio.create_task(self.evaluate())
        if passed(self.checkpoint_interval):
            self.save_checkpoint(step - step % self.checkpoint_interval)
        if step != before and (self._watching is None or self._watching.done()):
            self._watching = asyncio.create_task(self._watch_weights(step))
        if step != before and self.items_sent_this_step >= self.config.min_items_sent_before_logging:
            self.items_sent_this_step = 0
            await self.wandb_log({})

    async def _watch_weights(self, step: int) -> None:
        with suppress(KernelBenchEnvError):  # the next rollout meets it too
            for watch in self._watches:
                await watch.check(step)

    async def _follow(self, trainer: BundledTrainer) -> None:
        """Outlasts Atropos's loop, which ends once the last batch is taken."""
        try:
            await run_all([trainer.follow(self._run), self._evaluate_adapters(trainer)])
        except Exception as error:  # nothing awaits this task until the end
            self._failure = self._failure or error

    async def _evaluate_adapters(self, trainer: BundledTrainer) -> None:
        if (every := self.config.steps_per_eval) > 0:
            async for _ in trainer.evaluations(self._run, every):
                self._name_models()
                self.eval_runner = asyncio.create_task(self.evaluate())
                await self.eval_runner

    async def evaluate(self, *args: Any, **kwargs: Any) -> None:
        try:
            if trainer := self.bundled_trainer:
                step = trainer.step_of(self._run.policy.model)
                before_a_stop = [sample for sample in self._run.folder.evaluated() if sample.step == step]
                await self._run.evaluate(before_a_stop, step=step)
            else:
                for server in self._run.servers:
                    await server.refresh()
                await self._run.evaluate()
        except Exception as error:  # nothing awaits this task
            self._failure = self._failure or error

    async def add_rollouts_for_wandb(self, scored_data: Any, item: Any = None) -> None:
        """The run's monitor keeps them, with their verdicts."""

    async def wandb_log(self, wandb_metrics: dict[str, float] | None = None) -> None:
        self.completion_lengths.clear()
        self._run.report(self.perf_stats(wandb_metrics or {}))

    async def _wind_down(self) -> None:
        tasks = {*self.workers, *self._rollouts, *filter(None, [self.eval_runner, self._watching, self._following])}
        for task in tasks:
            if not task.cancelling():  # a second cancellation would cut short the clean-up after the first
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._steps_are_the_trainers:  # the caller may use its config again
            self.config.total_steps = -1
        if hasattr(self, "env_id"):
            self._run.report()
            with suppress(*API_ERRORS):
                await self._api.call("POST", "/disconnect-env", {"env_id": self.env_id})

    async def _until(self, method: str, path: str, body: dict[str, Any] | None, ready: Callable[[Any], bool]) -> Any:
        """Asks until the answer is ready, through any outage."""
        while True:
            with suppress(*API_ERRORS):
                if ready(answer := await self._api.call(method, path, body)):
                    return answer
            await asyncio.sleep(_POLL_SECONDS)
