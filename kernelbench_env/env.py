"""The Atropos environment: a thin adapter between Atropos's loop and a Run."""

import asyncio
import logging
import runpy
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
import tenacity
from atroposlib.envs.base import BaseEnv, BaseEnvConfig, EvalHandlingEnum
from atroposlib.envs.server_handling.server_baseline import APIServerConfig

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.groups import Group
from kernelbench_env.rollout.startup import open_run
from kernelbench_env.rollout.tokenizer import byte_tokenizer
from kernelbench_env.runs.records import DropCause
from kernelbench_env.settings import Config, EnvSettings, ServerSettings
from kernelbench_env.settings.server import DEFAULT_URL
from kernelbench_env.settings.urls import without_credentials

logger = logging.getLogger(__name__)

# Atropos sets this logger to DEBUG, and writes to it ten times a second.
logging.getLogger("atroposlib.envs.base").setLevel(logging.WARNING)

_API_SECONDS = 10
_API_ERRORS = (aiohttp.ClientError, tenacity.RetryError, TimeoutError)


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
    ) -> None:
        if slurm or testing:
            raise InputError("slurm and testing are not supported. List the servers, or use the replay setting.")
        servers = [
            server if isinstance(server, ServerSettings) else ServerSettings(**server.model_dump(exclude_unset=True))
            for server in server_configs
        ]
        self._config = Config(config, servers)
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
                "eval_handling": EvalHandlingEnum(config.eval_handling),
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
        except _API_ERRORS as error:
            raise HostError(
                f"The Atropos API at {without_credentials(self.config.rollout_server_url)} does not answer. "
                "Start it with `run-api`, or set --env.rollout_server_url."
            ) from error

    async def setup(self) -> None:
        await self._api("GET", "/info")
        # Atropos calls cleanup() after every rollout and never at the end, so the run is closed by env_manager.
        self._run = await self._stack.enter_async_context(open_run(self._config, "serve"))
        self._stack.push_async_callback(self._wind_down)
        self.tokenizer = self._run.tokenizer.backend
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
        while (trainer := await self._api("GET", "/wandb_info"))["project"] is None:
            await asyncio.sleep(0.5)
        self._run.monitor.start_wandb(trainer["project"], trainer["group"])

    async def _register_env(self) -> dict[str, Any]:
        while (answer := await super()._register_env())["status"] != "success":  # Atropos would warn every second
            await asyncio.sleep(0.5)
        if self.config.total_steps == -1 and answer["num_steps"] == -1:
            self.config.total_steps = sys.maxsize
        return answer

    async def get_server_info(self) -> None:
        with suppress(ValueError):  # a batch smaller than a group, which is explained below
            await super().get_server_info()
        batch, group = self.config.batch_size, self.config.group_size
        if batch < group or batch % group:
            raise InputError(f"env.group_size ({group}) must divide the trainer's batch size ({batch}).")
        if group == 1 and self.config.ensure_scores_are_not_same:
            raise InputError("env.group_size is 1, so env.ensure_scores_are_not_same would drop every group.")
        self._run.step = self.curr_step
        if self.max_token_len > 0:
            self._run.sequence_limit = self.max_token_len - 1  # Atropos drops a sequence that reaches the limit
        self._run.fit_budget()
        self._run.train.require_any()
        logger.info("Serving groups of %d for batches of %d.", group, batch)

    async def get_next_item(self) -> Problem:
        return self._run.train.draw()

    async def collect_trajectories(self, item: Problem) -> tuple[list[dict[str, Any]] | None, list[Problem]]:
        if task := asyncio.current_task():
            self._rollouts.add(task)
            task.add_done_callback(self._rollouts.discard)
        try:
            groups = await self._run.collect(item)
        except Exception as error:  # Atropos would log it and go on for ever
            self._failure = self._failure or error
            return None, []
        self._groups.update({id(group.data): group for group in groups})
        return [group.data for group in groups] or None, []

    async def _send_scored_data_to_api(self, scored_data: list[dict[str, Any]]) -> None:
        groups = [self._groups.pop(id(data)) for data in scored_data]
        try:
            await super()._send_scored_data_to_api(scored_data)
        except BaseException as error:
            cause = DropCause.CANCELLED if isinstance(error, asyncio.CancelledError) else DropCause.SEND_FAILED
            groups = [group.dropped(cause) for group in groups]
            raise
        finally:
            try:
                for group in groups:
                    self._run.settle(group)
            except HostError as error:
                self._failure = self._failure or error

    async def env_step_checks(self) -> None:
        if self._failure:
            raise self._failure
        before, every = self.curr_step, self.config.steps_per_eval
        self._run.step = self.status_dict["current_step"]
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
            with suppress(*_API_ERRORS):
                await self._api("POST", "/disconnect-env", {"env_id": self.env_id})

    async def _api(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        url, timeout = self.config.rollout_server_url + path, aiohttp.ClientTimeout(_API_SECONDS)
        async with aiohttp.request(method, url, json=body, timeout=timeout, raise_for_status=True) as response:
            return await response.json()
