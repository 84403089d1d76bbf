"""`evaluate`: correctness and fast_p on the held-out problems."""

from argparse import Namespace

from rich.table import Column, Table

from kernelbench_env.cli.terminal import progress_bar, show
from kernelbench_env.errors import HostError
from kernelbench_env.runs.evaluation import evaluation_metrics
from kernelbench_env.settings import Config


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.rollout.startup import open_run

    async with open_run(config, "evaluate") as current:
        current.fit_budget()
        current.monitor.start_wandb()
        with progress_bar("Problems", len(current.held_out.problems)) as advance:
            evaluation = await current.evaluate(advance)

    if evaluation.correctness is None:
        current.held_out.require_any()
        raise HostError(f"No sample could be scored. The records are in {current.folder.path}.")
    table = Table("metric", Column("value", justify="right"))
    for name, value in evaluation_metrics(evaluation).items():
        table.add_row(name, f"{value:.3f}" if isinstance(value, float) else str(value))
    show(table)
    print(f"Saved to {current.folder.path / 'evaluations.jsonl'}")
    return 0
