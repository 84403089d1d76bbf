"""Puts a Run together from its settings. The quick checks come first, so that a mistake shows before the wait."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from kernelbench_env import scorers
from kernelbench_env.errors import InputError
from kernelbench_env.examples import example_answers
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problems, split_problems
from kernelbench_env.rollout.policy import Policy
from kernelbench_env.rollout.pool import ProblemPool
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.rollout.replay import Replay, Saved, read_replay
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.server import InferenceServer, ServerPool
from kernelbench_env.rollout.tokenizer import BYTES, ChatTokenizer
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.runs.monitor import Monitor
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)

EXAMPLES = "examples"


def replay_source(config: Config) -> str | None:
    """`examples`, the path of a file, or None when completions come from a server."""
    if config.env.replay == EXAMPLES and any(server.base_url for server in config.servers):
        return None
    return config.env.replay


@asynccontextmanager
async def open_run(config: Config, command: str) -> AsyncIterator[Run]:
    env = config.env
    replay = replay_source(config)
    saved = read_replay(Path(replay).expanduser()) if replay and replay != EXAMPLES else {}
    problems = load_problems(env.problems, env.dataset)
    policy: Policy

    async with AsyncExitStack() as stack:
        if replay:
            model = f"replay of {replay}"
            tokenizer = await _tokenizer(config, config.servers[0].model_name or BYTES)
        else:
            model, tokenizer, policy = await _connect(config, stack)

        logger.info(
            "Starting the scorer. The first start on a machine builds and checks a kernel, which takes a while."
        )
        scorer = await stack.enter_async_context(scorers.open_scorer(env.scoring()))
        device = scorer.device

        train: Sequence[Problem]
        held_out: Sequence[Problem]
        if replay == EXAMPLES:
            saved = {key: list(map(Saved, texts)) for key, texts in example_answers(device.language).items()}
            logger.info("Replaying bundled example answers: no model wrote them in this run. The scoring is real.")
        if replay:
            policy = Replay(saved, tokenizer)
            train = held_out = _answered(problems, saved, env.problems)
        else:
            split = split_problems(problems, env.eval_fraction)
            train, held_out = split.train, split.held_out
            logger.info("%d problems to train on, %d held out.", len(train), len(held_out))

        auditor = scorer if env.protocol == "strict" else None
        run = Run(
            config=config,
            scorer=scorer,
            policy=policy,
            tokenizer=tokenizer,
            prompts=Prompts(env.scoring(), device, env.prompts),
            train=ProblemPool(train, env.seed, auditor),
            held_out=ProblemPool(held_out, env.seed, auditor),
            folder=RunFolder(config, command),
            monitor=Monitor(config),
        )
        stack.callback(run.monitor.close)
        run.folder.begin(device, model, tokenizer.name)
        logger.info("Recording to %s", run.folder.path)
        yield run


async def _tokenizer(config: Config, default: str) -> ChatTokenizer:
    name = config.env.tokenizer_name or config.servers[0].tokenizer_name or default
    return await asyncio.to_thread(ChatTokenizer, name, config.env.thinking_mode)


async def _connect(config: Config, stack: AsyncExitStack) -> tuple[str, ChatTokenizer, Policy]:
    servers = [InferenceServer(settings, config.env) for settings in config.servers]
    for server in servers:
        stack.push_async_callback(server.connection.close)
    for server in servers:
        await server.identify()
    tokenizer = await _tokenizer(config, servers[0].weights)
    apis = [await server.choose_api(tokenizer) for server in servers]
    for server, api in zip(servers, apis, strict=True):
        logger.info("Sampling %s from %s, through its %s API.", server.model, server.connection.url, api)
    if "chat" in apis:
        logger.warning(
            "A chat API gives text only. Its completions are tokenized again and their groups carry no logprobs, so "
            "they suit evaluation and offline data, but not a trainer that needs importance ratios."
        )
    return servers[0].model, tokenizer, ServerPool(servers)


def _answered(problems: Sequence[Problem], saved: Mapping[str, object], selection: str) -> list[Problem]:
    answered = [problem for problem in problems if problem.id in saved]
    if not answered:
        raise InputError(
            f"replay has no completions for the problems `{selection}`. It has some for {', '.join(list(saved)[:5])}."
        )
    if skipped := len(saved) - len(answered):
        logger.warning("Skipping the completions of %d problems that are not among `%s`.", skipped, selection)
    return answered
