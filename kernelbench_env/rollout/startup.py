"""Puts a Run together from its settings. The quick checks come first, so that a mistake shows before the wait."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from kernelbench_env import scorers
from kernelbench_env.errors import InputError
from kernelbench_env.examples import example_answers
from kernelbench_env.inference.checks import check_logprobs
from kernelbench_env.inference.policy import Policy, Sampling
from kernelbench_env.inference.replay import Replay
from kernelbench_env.inference.saved import Line, Saved, as_episodes, read_saved
from kernelbench_env.inference.servers import InferenceServer, ServerPool
from kernelbench_env.inference.tokenizer import BYTES, ChatTokenizer
from kernelbench_env.inference.tool_syntax import ToolSyntax
from kernelbench_env.languages import language_for
from kernelbench_env.problem import Problem
from kernelbench_env.problems import Split, load_problems
from kernelbench_env.problems.generator import sized_for
from kernelbench_env.rewards import own_function
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.curriculum import Curriculum, ProblemPool
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.rollout.replaying import NoScorer, adopt_settings, graded_on
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.upstream_prompt import prompts_folder
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.runs.monitor import Monitor
from kernelbench_env.runs.problems import listed, require_unchanged
from kernelbench_env.runs.records import Sample
from kernelbench_env.settings import Config, EnvSettings
from kernelbench_env.system.hardware import example_device
from kernelbench_env.verdict import Status

logger = logging.getLogger(__name__)

EXAMPLES = "examples"


def replay_source(config: Config) -> str | None:
    """`examples`, the path of a file, or None when completions come from a server."""
    if config.env.replay == EXAMPLES and any(server.base_url for server in config.servers):
        return None
    return config.env.replay


def checked_problems(config: Config, command: str) -> Split:
    """The selected problems, after the checks that need neither a server nor a scorer."""
    env = config.env
    env.require_usable_paths()
    replay, by_fraction = replay_source(config), env.eval_problems is None
    if not replay and by_fraction and env.eval_fraction == (0 if command == "evaluate" else 1):
        raise InputError(f"env.eval_fraction is {env.eval_fraction:g}, which leaves no problem for `{command}`.")
    if command == "serve" and env.group_size == 1 and env.ensure_scores_are_not_same:
        raise InputError("env.group_size is 1, so env.ensure_scores_are_not_same would drop every group.")
    own_function(env.reward)
    if env.upstream_prompt:
        prompts_folder(env.upstream_prompt)
    if replay and by_fraction:  # a replay holds nothing out
        problems = load_problems(env.problems, env.dataset)
        return Split(problems, problems)
    return env.split(training=command != "evaluate")


def check_prompts(env: EnvSettings, split: Split, gpu: bool) -> None:
    """Renders them for a made-up device, where the scorer's own is known only after a long wait."""
    device = example_device(language_for(env, gpu).name, gpu)
    prompts = Prompts(env, device, env.prompts, env.upstream_prompt)
    for problem in (*split.train, *split.held_out):
        prompts.messages(problem)


def check_tools(config: Config) -> None:
    """For a model that is named, before its server is started."""
    if config.env.tools and (name := _tokenizer_name(config) or config.servers[0].model_name):
        ToolSyntax(ChatTokenizer(name, config.env.thinking_mode)).require_parser()


@asynccontextmanager
async def open_run(config: Config, command: str) -> AsyncIterator[Run]:
    env = config.env
    replay = replay_source(config)
    saved = Saved()
    if replay and replay != EXAMPLES:
        saved = read_saved(Path(replay), "eval" if command == "evaluate" else "train")
        adopt_settings(env, saved)
    train, held_out = checked_problems(config, command)
    if saved.episodes:
        train = held_out = _answered(Split(train, held_out), saved, env, command)
    policy: Policy
    servers: list[InferenceServer] = []

    async with AsyncExitStack() as stack:
        folder = stack.enter_context(RunFolder(config, command))
        folder.require_same_problems([*train, *held_out])
        if replay:
            model = f"replay of {replay}"
            name = _tokenizer_name(config) or config.servers[0].model_name or BYTES
            tokenizer = await asyncio.to_thread(ChatTokenizer, name, env.thinking_mode)
        else:
            servers = [InferenceServer(settings, env) for settings in config.servers]
            for server in servers:
                stack.push_async_callback(server.connection.close)
            tokenizer = await _connect(servers, config, command)
            policy = ServerPool(servers)
            model = policy.model

        stored_device = graded_on(env, saved.run) if saved.run else None
        # A group can do without a few verdicts, but an evaluation is not complete until it has them all.
        gaps = any(isinstance(each, Sample) and each.verdict.status is Status.UNSCORED for each in saved.answers)
        scorer: scorers.Scorer
        if stored_device and not (gaps and command == "evaluate"):
            scorer = NoScorer(stored_device)
        else:
            logger.info("Starting the scorer.")
            scorer = await stack.enter_async_context(scorers.open_scorer(env.scoring()))
        device = scorer.device

        if replay == EXAMPLES:
            answers = example_answers(device.language).items()
            saved = Saved(as_episodes(Line(problem=name, text=text) for name, texts in answers for text in texts))
            train = held_out = _answered(Split(train, held_out), saved, env, command)
            logger.info("Replaying bundled example answers: no model wrote them in this run. The scoring is real.")
        if replay:
            if reused := bool(stored_device and stored_device.name == device.name):
                logger.info("Keeping the verdicts from %s. --env.regrade true grades the answers again.", device.name)
            policy = Replay(saved, tokenizer, reused)
        else:
            logger.info("%d problems to train on, %d held out.", len(train), len(held_out))
        if any(sized_for(problem) not in (None, device.kind) for problem in (*train, *held_out)):
            logger.warning(
                "Some generated problems are not sized for this device, %s. "
                "Select generated/N for a GPU, and generated/cpu/N for the CPU.",
                device.name,
            )

        auditor = scorer if env.rules.audits_problems else None
        prompts = Prompts(env, device, env.prompts, env.upstream_prompt)
        run = Run(
            config=config,
            scorer=scorer,
            policy=policy,
            context=Context(env, prompts, tokenizer, policy.context_tokens, last_feedback=False),
            train=ProblemPool(train, auditor),
            held_out=ProblemPool(held_out, auditor),
            curriculum=Curriculum(train, env.seed, env.curriculum_floor if env.curriculum else 1),
            folder=folder,
            monitor=Monitor(config),
            servers=servers,
        )
        stack.callback(run.monitor.close)
        for pool in (run.train, run.held_out):
            pool.left_out |= {p.id: saved.left_out[p.id] for p in pool.problems if p.id in saved.left_out}
        run.folder.begin(device, model, tokenizer.name, held_out, saved.digest)
        logger.info("Recording to %s", run.folder.path)
        if earlier := folder.earlier:
            logger.info("Resuming after %d samples and %d kept groups.", earlier.samples, earlier.tally.kept)
            run.monitor.resume(earlier)
            for outcome in earlier.outcomes:
                run.curriculum.learn(outcome)
        yield run


def _tokenizer_name(config: Config) -> str | None:
    return config.env.tokenizer_name or config.servers[0].tokenizer_name


async def _connect(servers: Sequence[InferenceServer], config: Config, command: str) -> ChatTokenizer:
    env, apis = config.env, []
    for server in servers:
        await server.identify()
    tokenizer = await servers[0].load_tokenizer(_tokenizer_name(config))
    syntax = ToolSyntax(tokenizer) if env.tools else None
    temperature = env.temperature_of("eval" if command == "evaluate" else "train")
    for server in servers:
        apis.append(
            await server.choose_api(tokenizer, Sampling(env.max_token_length, temperature, env.top_p, env.top_k))
        )
        logger.info("Sampling %s from %s, through its %s API.", server.models.chosen, server.connection.url, apis[-1])
        if complaint := server.models.complaint():
            logger.warning("%s answers, but %s", server.connection.url, complaint)
        if syntax and apis[-1] != "chat":
            syntax.require_parser()
        if apis[-1] != "chat" and command != "evaluate":
            await check_logprobs(server, env)
    if "chat" in apis:
        logger.warning(
            "A chat API gives text only. Its completions are tokenized again and their groups carry no logprobs, so "
            "they suit evaluation and offline data, but not a trainer that needs importance ratios."
        )
    return tokenizer


def _answered(split: Split, saved: Saved, env: EnvSettings, command: str) -> list[Problem]:
    """The problems of a replay. Those that its evaluation left out are among them, to be counted as that again."""
    problems = split.held_out if command == "evaluate" else split.train
    selection = (command == "evaluate" and env.eval_problems) or env.problems
    selection = selection if len(selection) < 200 else f"{selection[:200]}..."
    skipped = sorted(saved.episodes.keys() - {problem.id for problem in problems})
    if len(skipped) == len(saved.episodes):
        raise InputError(
            f"replay has no completions for the problems `{selection}`. It has some for {listed(skipped)}."
        )
    if skipped:
        logger.warning(
            "Skipping the answers to %d problems outside `%s`: %s.", len(skipped), selection, listed(skipped)
        )
    require_unchanged(((answer.problem, answer.problem_digest) for answer in saved.answers), problems, env.replay)
    return [problem for problem in problems if problem.id in saved.episodes or problem.id in saved.left_out]
