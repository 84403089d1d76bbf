"""`process`: write scored groups to a folder."""

from argparse import Namespace

from kernelbench_env.cli.terminal import progress_bar, show, verdict_table
from kernelbench_env.runs.records import Sample
from kernelbench_env.settings import Config

_ROWS = 40


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.rollout.groups import Group
    from kernelbench_env.rollout.offline import collect_groups, groups_wanted
    from kernelbench_env.rollout.startup import EXAMPLES, open_run, replay_source

    if "ensure_scores_are_not_same" not in config.env.model_fields_set:
        config.env.ensure_scores_are_not_same = False  # offline data has uses for a group without an advantage

    shown: list[Sample] = []
    async with open_run(config, "process") as current:
        current.fit_budget()
        current.monitor.start_wandb()
        with progress_bar("Groups", groups_wanted(current)) as advance:

            def on_done(groups: list[Group]) -> None:
                shown.extend(sample for group in groups for sample in group.samples)
                del shown[_ROWS:]
                advance()

            await collect_groups(current, on_done)

    total = current.monitor.total
    table = verdict_table("problem", [(sample.problem, sample.verdict, sample.reward) for sample in shown], 100)
    if replay_source(config) == EXAMPLES:
        table.title = "Bundled example answers, scored on this machine"
    if len(shown) < total.statuses.total():
        table.caption = f"{len(shown)} of {total.statuses.total()} samples"
    show(table)
    print(f"Wrote {total.kept} groups to {current.folder.path}")
    return 0
