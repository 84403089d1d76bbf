"""The Atropos environment: a thin adapter between Atropos's loop and a Run."""

import asyncio
import logging
import runpy
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any

import aiohttp
import tenacity
from atroposlib.envs.base import BaseEnv, BaseEnvConfig, EvalHandlingEnum
from atroposlib.envs.server_handling.server_baseline import APIServerConfig

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.groups import Group
from kernelbench_env.rollout.progress import Progress
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.startup import open_run
from kernelbench_env.rollout.tokenizer import byte_tokenizer
from kernelbench_env.rollout.trainer_api import API_ERRORS, TrainerApi
from kernelbench_env.runs.records import DropCause
from kernelbench_env.settings import Config, EnvSettings, ServerSettings
from kernelbench_env.settings.server import DEFAULT_URL
from kernelbench_env.settings.urls import without_credentials

logger = logging.getLogger(__name__)

# Atropos sets this logger to DEBUG, and writes to it ten times a second.
logging.getLogger("atroposlib.envs.base").setLevel(logging.WARNING)

_POLL_SECONDS = 0.5
_SEND_ATTEMPTS = 3


class KernelBenchEnvConfig(EnvSettings, BaseEnvConfig):
    """EnvSettings, as the type that Atropos asks for."""


class KernelBenchEnv(BaseEnv):
    """Run it with `await env.env_manager()`. Cancelling that stops every rollout and closes the scorer."""

    name = "kernelbench"
    env_config_cls = KernelBenchEnvConfig
    eval_runner: asyncio.Task[None] | None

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
        servers = [
            server if isinstance(server, ServerSettings) else ServerSettings(**server.model_dump(exclude_unset=True))
            for server in server_configs
        ]
        self._config = Config(config, servers)
        self._view = view
        self._api = TrainerApi(config.rollout_server_url)
        self._polling = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._rollouts: set[asyncio.Task[Any]] = set()
        self._groups: dict[int, Group] = {}
        self._failure: Exception | None = None

        # Atropos loads a tokenizer and makes clients here. It gets stand-ins: the real tokenizer may depend on what
        # the server says, and Atropos's clients hang on a dead server and lose the sampled token ids.
        stand_ins = [APIServerConfig(base_url=DEFAULT_URL, api_key="unused") for _ in servers]
        with tempfile.TemporaryDirectory() as folder:
            byte_tokenizer().save_pretrained(folder)
            changes = {
                "tokenizer_name": folder,
                "data_path_to_save_groups": None,
                "eval_handling": EvalHandlingEnum.NONE,  # its other ways cancel rollouts; see get_next_item
            }
            super().__init__(KernelBenchEnvConfig(**dict(config)).model_copy(update=changes), stand_ins)

    @classmethod
    def config_init(cls) -> tuple[KernelBenchEnvConfig, list[ServerSettings]]:
        return KernelBenchEnvConfig(), [ServerSettings()]

    @classmethod
    def cli(cls) -> None:
        """This package's command line. Atropos's would print the API key and ignore mistyped keys."""
        runpy.run_module("kernelbench_env", run_name="__main__")

    async def env_manager(self) -> None:
        try:
            async with self._stack:
                await super().env_manager()
                if self.eval_runner:  # that of the last step
                    await self.eval_runner
                if self._failure:
                    raise self._failure
        except API_ERRORS as error:
            raise HostError(
                f"The Atropos API at {self._api.shown} does not answer. "
                "Start it with `run-api`, or set --env.rollout_server_url."
            ) from error

    async def setup(self) -> None:
        await self._api.call("GET", "/info")
        # Atropos calls cleanup() after every rollout and never at the end, so the run is closed by env_manager.
        self._run = await self._stack.enter_async_context(open_run(self._config, "serve"))
        if self._view:
            await self._stack.enter_async_context(self._view(self._run))
        self._stack.push_async_callback(self._wind_down)
        self.tokenizer = self._run.context.tokenizer.backend
        if self.config.worker_timeout is None:
            self.config.worker_timeout = self._run.worst_group_seconds()
        if self.config.worker_timeout > 0:
            self._run.group_seconds = self.config.worker_timeout
        if self.config.temperature != 1:
            logger.warning(
                "temperature is not 1: start vLLM with `--logprobs-mode processed_logprobs`, or its logprobs will "
                "not be those that the trainer computes."
            )

    async def setup_wandb(self) -> None:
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
        if self._config.env.total_steps == -1:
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
        if group == 1 and self.config.ensure_scores_are_not_same:
            raise InputError("env.group_size is 1, so env.ensure_scores_are_not_same would drop every group.")
        self._run.step = self.curr_step
        self._run.progress = Progress("steps", self.curr_step, None if steps == sys.maxsize else steps)
        # Atropos drops a sequence that reaches the limit.
        self._run.context.trainer_tokens = self.max_token_len - 1 if self.max_token_len > 0 else None
        self._run.fit_budget()
        self._run.train.require_any()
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
        if waited:
            logger.info("The Atropos API is back.")

    def load_checkpoint(self) -> None:
        """The run folder holds the state. Atropos's checkpoints are per registration, so a restart misses them."""

    def save_checkpoint(self, step: int, data: Any = None) -> None:
        """See load_checkpoint."""

    async def get_next_item(self) -> Problem | None:
        env = self._config.env
        if self.eval_runner and not self.eval_runner.done():
            share = {"NONE": 1, "LIMIT_TRAIN": env.eval_limit_ratio, "STOP_TRAIN": 0}[env.eval_handling]
            if len(self.workers) >= int(share * self._run.workers):
                return None
        return self._run.draw()

    async def collect_trajectories(self, item: Problem) -> tuple[list[dict[str, Any]] | None, list[Problem]]:
        if task := asyncio.current_task():
            self._rollouts.add(task)
            task.add_done_callback(self._rollouts.discard)
        try:
            groups = await self._run.collect(item)
            self._run.settle([group for group in groups if not group.data])
        except Exception as error:  # Atropos would log it and go on for ever
            self._failure = self._failure or error
            return None, []
        self._groups.update({id(group.data): group for group in groups if group.data})
        return [group.data for group in groups if group.data] or None, []

    async def _send_scored_data_to_api(self, scored_data: list[dict[str, Any]]) -> None:
        groups = [self._groups.pop(id(data)) for data in scored_data]
        try:
            await self._deliver(scored_data)
        except asyncio.CancelledError:
            groups = [group.dropped(DropCause.CANCELLED) for group in groups]
            # Atropos takes a cancelled rollout up again only if it had not yet been collected.
            self._run.sampler.release(groups[0].outcome.problem)
            raise
        except Exception as error:
            groups = [group.dropped(DropCause.SEND_FAILED) for group in groups]
            if isinstance(error, API_ERRORS):
                logger.warning("The Atropos API did not take a group: %s", without_credentials(str(error)))
            else:
                self._failure = self._failure or error
        finally:
            try:
                self._run.settle(groups)
            except HostError as error:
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
        if self._failure:
            raise self._failure
        before, every = self.curr_step, self.config.steps_per_eval
        self._run.step = self._run.progress.done = self.status_dict["current_step"]
        await super().env_step_checks()
        # Atropos compares remainders, so it misses an interval of 1, and any jump of a whole interval.
        due = every > 0 and self.curr_step // every > before // every
        if due and (self.eval_runner is None or self.eval_runner.done()):
            self.eval_runner = asyncio.create_task(self.evaluate())

    async def evaluate(self, *args: Any, **kwargs: Any) -> None:
        try:
            await self._run.evaluate()
        except Exception as error:  # nothing awaits this task
            self._failure = self._failure or error

    async def add_rollouts_for_wandb(self, scored_data: Any, item: Any = None) -> None:
        """The run's monitor keeps them, with their verdicts."""

    async def wandb_log(self, wandb_metrics: dict[str, float] | None = None) -> None:
        self.completion_lengths.clear()
        self.task_successful.clear()
        self._run.report(self.perf_stats(wandb_metrics or {}))

    async def _wind_down(self) -> None:
        tasks = {*self.workers, *self._rollouts, *([self.eval_runner] if self.eval_runner else [])}
        for task in tasks:
            if not task.cancelling():  # a second cancellation would cut short the clean-up after the first
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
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
