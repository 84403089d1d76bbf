"""`process`: write scored groups to a folder."""

from argparse import Namespace
from collections.abc import Sequence

from kernelbench_env.cli.terminal import show, verdict_table
from kernelbench_env.runs.records import Sample
from kernelbench_env.settings import Config

_ROWS = 40


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.cli.reported import reported_run
    from kernelbench_env.rollout.groups import Group
    from kernelbench_env.rollout.offline import collect_groups
    from kernelbench_env.rollout.startup import EXAMPLES, replay_source

    if "ensure_scores_are_not_same" not in config.env.model_fields_set:
        config.env.ensure_scores_are_not_same = False  # offline data has uses for a group without an advantage

    shown: list[Sample] = []

    def on_kept(groups: Sequence[Group]) -> None:
        shown.extend(sample for group in groups for sample in group.samples)
        del shown[_ROWS:]

    async with reported_run(args, config) as (current, hooks):
        await collect_groups(current, on_kept, hooks)

    total = current.monitor.total
    label = "{0.problem}, turn {0.turn}" if config.env.max_turns > 1 else "{0.problem}"
    table = verdict_table("problem", [(label.format(sample), sample.verdict, sample.reward) for sample in shown], 100)
    if replay_source(config) == EXAMPLES:
        table.title = "Bundled example answers, scored on this machine"
    if len(shown) < total.statuses.total():
        table.caption = f"{len(shown)} of {total.statuses.total()} samples"
    if shown:
        show(table)
    print(f"Wrote {total.kept} groups to {current.folder.path}")
    return 0
