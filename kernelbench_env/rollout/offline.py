"""Collecting groups without a trainer."""

from collections.abc import Callable

from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.groups import Group
from kernelbench_env.rollout.run import Run
from kernelbench_env.tasks import run_all

_MAX_DROPS_IN_A_ROW = 50
_GROUPS_PER_REPORT = 10


def groups_wanted(run: Run) -> int:
    steps = run.config.env.total_steps
    return steps if steps > 0 else len(run.train.problems) - len(run.train.left_out)


async def collect_groups(run: Run, on_done: Callable[[list[Group]], None]) -> None:
    """Writes `total_steps` groups, making up for those dropped; or, without that setting, tries each problem once."""
    replace_dropped = run.config.env.total_steps > 0
    run.train.require_any()
    # Drawn ahead of the audits, or a problem that is left out would let another be drawn twice.
    waiting = iter([run.train.draw() for _ in range(groups_wanted(run))])
    drops_in_a_row = 0

    async def collect(problem: Problem) -> list[Group]:
        nonlocal drops_in_a_row
        groups = await run.collect(problem)
        drops_in_a_row = 0 if groups else drops_in_a_row + (problem.id not in run.train.left_out)
        if replace_dropped and drops_in_a_row >= _MAX_DROPS_IN_A_ROW:
            raise HostError(f"{drops_in_a_row} groups in a row were dropped. {_causes(run)}")
        return groups

    async def work() -> None:
        for problem in waiting:
            groups = await collect(problem)
            while replace_dropped and not groups:
                groups = await collect(run.train.draw())
            for group in groups:
                run.settle(group)
                if run.monitor.total.kept % _GROUPS_PER_REPORT == 0:
                    run.report()
            on_done(groups)

    await run_all(work() for _ in range(run.workers))
    run.report()
    if not run.monitor.total.kept:
        run.train.require_any()
        raise HostError(f"Every group was dropped. {_causes(run)}")


def _causes(run: Run) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in run.monitor.total.dropped.most_common())
    return f"Causes: {causes}. The samples are in {run.folder.path}."
