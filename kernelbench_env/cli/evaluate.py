"""`evaluate`: correctness and fast_p on the held-out problems."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

from rich.table import Column, Table

from kernelbench_env.cli.terminal import printable, show
from kernelbench_env.errors import HostError
from kernelbench_env.runs.metrics import figure
from kernelbench_env.runs.monitor import Progress
from kernelbench_env.runs.problems import Training, listed
from kernelbench_env.runs.records import Estimate
from kernelbench_env.settings import Config
from kernelbench_env.verdict import Status

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trained-in",
        metavar="RUN_DIR",
        type=lambda text: Path(os.path.expanduser(text)),
        action="append",
        default=[],
        help="a run that trained this model: warn if it trained on the problems reported, or on near-duplicates",
    )


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.cli.reported import reported_run

    trainings = {run_dir: Training(run_dir) for run_dir in args.trained_in}
    async with reported_run(args, config) as (current, _):
        earlier = current.folder.evaluated()
        current.progress = Progress("problems", len({s.problem for s in earlier}), len(current.held_out.problems))
        evaluation = await current.evaluate(earlier, current.progress)

    if evaluation.correctness is None:
        current.held_out.require_any()
        raise HostError(f"No sample could be scored. {current.folder.how_to_go_on}")
    unscored = evaluation.statuses.get(Status.UNSCORED, 0)
    levels = evaluation.by_level if len(evaluation.by_level) > 1 else {}
    show(_table({"all": evaluation.metrics} | {f"level {level}": figures for level, figures in levels.items()}))
    if evaluation.by_turn:
        show(_table({f"turn {turn}": figures for turn, figures in evaluation.by_turn.items()}))
    print(
        f"Problems: {evaluation.problems}, of which {len(evaluation.left_out)} left out. "
        f"Samples: {evaluation.samples}, of which {unscored} unscored."
    )
    for problem, reason in evaluation.left_out.items():
        print(printable(f"  Left out {problem}: {reason}"))
    env, device = config.env, current.scorer.device
    prompt = "unknown, since this is a replay" if current.replay else current.context.prompts.origin
    print(printable(f"Prompt: {prompt}. Language: {device.language}. Device: {device.name}."))
    sampling = f" Episodes a problem: {env.eval_episodes}. Temperature: {env.temperature_of('eval'):g}."
    print(
        f"Rules: protocol {env.protocol}, precision {env.precision}, baseline {env.baseline}, shapes {env.shapes}"
        f"{', with gradients' * env.gradients}{', weights loaded' * (env.weights == 'loaded')}. "
        f"Turns: {env.max_turns}{f', with up to {env.max_tool_calls} tool calls each' * env.tools}."
        f"{'' if current.replay else sampling}"
    )
    reported = [problem for problem in current.held_out.problems if problem.id not in evaluation.left_out]
    for run_dir, training in trainings.items():
        if seen := [problem.id for problem in training.covers(reported)]:
            logger.warning(
                "These figures are not of unseen problems: %s trained on %d of the %d, or on near-duplicates: %s.",
                *(run_dir, len(seen), len(reported), listed(seen)),
            )
        else:
            print(printable(f"{run_dir} trained on none of these problems, nor on a near-duplicate."))
    print(f"Saved to {current.folder.path / 'evaluations.jsonl'}")
    if unscored or evaluation.unfinished:
        raise HostError(
            f"These figures are incomplete. Unscored samples: {unscored}. Unfinished problems: "
            f"{len(evaluation.unfinished)}. {current.folder.how_to_go_on}"
        )
    return 0


def _table(columns: Mapping[str, Mapping[str, Estimate]]) -> Table:
    table = Table("metric", *(Column(heading) for heading in columns), caption="[95% interval over problems]")
    for name in dict.fromkeys(name for figures in columns.values() for name in figures):
        table.add_row(name, *(_cell(figures[name]) if name in figures else "" for figures in columns.values()))
    return table


def _cell(estimate: Estimate) -> str:
    low, high = estimate.low, estimate.high
    return figure(estimate.value, 3) + ("" if low is None or high is None else f" [{figure(low)}, {figure(high)}]")
