"""`score`: grade answer files against one problem."""

import json
import logging
import textwrap
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kernelbench_env import scorers
from kernelbench_env.cli.terminal import printable, show, verdict_table
from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problem
from kernelbench_env.rewards import RewardContext, own_function, reward
from kernelbench_env.rollout.growth import Growth
from kernelbench_env.rollout.prompts import next_conversation
from kernelbench_env.settings import Config
from kernelbench_env.settings.keys import redacted
from kernelbench_env.sizes import resized
from kernelbench_env.system.resources import read_text
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import MAX_FEEDBACK_CHARS, Depth, Status

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("problem", metavar="PROBLEM", help="LEVEL/ID, starter/NAME, or a file in KernelBench's format")
    parser.add_argument("answers", metavar="ANSWER", nargs="+", help="a .py solution, or a model's raw completion")
    parser.add_argument("--json", action="store_true", help="print one JSON line per answer, in order")
    parser.add_argument("--debug", action="store_true", help="also ask the host's tools, and show expected values")


async def run(args: Namespace, config: Config) -> int:
    own_function(config.env.reward)
    completions = [read_text(Path(answer)) for answer in args.answers]
    problem = load_problem(args.problem, config.env.dataset)
    async with scorers.open_scorer(config.env.scoring()) as scorer:
        if sizes := await Growth(scorer, config.env).sizes(problem):
            problem = resized(problem, sizes)
            logger.info("%s is grown, as in training. --env.min_reference_ms 0 keeps its sizes.", problem.id)
        depth: Depth = "debug" if args.debug else "grade"
        verdicts = await run_all(scorer.score(problem, completion, depth) for completion in completions)
        verdicts = [redacted(verdict, config) for verdict in verdicts]
        if config.env.rules.audits_problems and any(verdict.status is Status.CORRECT for verdict in verdicts):
            await _warn_if_unfit(scorer, problem)

    contexts = [RewardContext(problem, completion) for completion in completions]
    rewards = await run_all(reward(v, config.env, context) for v, context in zip(verdicts, contexts, strict=True))
    rows = list(zip(args.answers, verdicts, rewards, strict=True))
    if args.json:
        for answer, verdict, value in rows:
            print(json.dumps({"answer": answer, **verdict.model_dump(mode="json"), "reward": value}), flush=True)
    else:
        show(verdict_table("answer", rows, MAX_FEEDBACK_CHARS))
        for answer, verdict, _ in rows if args.debug else ():
            told = next_conversation([], "", verdict, prompts=config.env.prompts)[-1]["content"]
            parts = (f"{answer}. A model is told:", textwrap.indent(told, "  "), verdict.findings, verdict.values)
            print(printable("\n\n".join(["", *filter(None, parts)])))

    if unscored := [f"{answer}: {v.feedback}" for answer, v, _ in rows if v.status is Status.UNSCORED]:
        raise HostError("Could not score " + "\n".join(unscored))
    return 0


async def _warn_if_unfit(scorer: scorers.Scorer, problem: Problem) -> None:
    try:
        audit = await scorer.audit(problem)
    except HostError as error:  # the verdicts still stand
        logger.warning("%s could not be audited: %s", problem.id, error)
        return
    if not audit.conclusive:
        logger.warning("%s could not be audited: %s", problem.id, audit.reason)
    elif not audit.trainable:
        logger.warning("`correct` says little on %s, which training leaves out: %s", problem.id, audit.reason)
