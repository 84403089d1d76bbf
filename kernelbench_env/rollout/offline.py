"""Collecting groups without a trainer."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from kernelbench_env.errors import HostError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import shuffled
from kernelbench_env.rollout.groups import Group
from kernelbench_env.rollout.run import Run
from kernelbench_env.runs.monitor import Progress
from kernelbench_env.runs.records import DropCause
from kernelbench_env.system.tasks import run_all

_MAX_DROPS_IN_A_ROW = 50
_GROUPS_PER_REPORT = 10

OnKept = Callable[[Sequence[Group]], None]


@dataclass(frozen=True)
class Hooks:
    """What a subclass of the environment does in the run's place."""

    collect: Callable[[Problem], Awaitable[list[Group]]] | None = None
    draw: Callable[[], Awaitable[Problem]] | None = None


async def collect_groups(run: Run, on_kept: OnKept, hooks: Hooks) -> None:
    """Goes on from what the folder holds: to `total_steps` groups or, without that, once through the problems."""
    run.train.require_any()
    await (_until_enough if run.config.env.total_steps > 0 else _one_pass)(run, on_kept, hooks)
    run.report()
    if not run.monitor.total.kept:
        run.train.require_any()
        raise HostError(f"Every group was dropped. {_causes(run)}")
    if run.config.env.total_steps <= 0 and run.monitor.total.dropped[DropCause.UNSCORED] > run.monitor.total.kept:
        raise HostError(f"Most groups could not be scored. {_causes(run)}")


async def _one_pass(run: Run, on_kept: OnKept, hooks: Hooks) -> None:
    problems = shuffled(run.train.usable(), run.config.env.seed)
    wanted = {problem.id: run.rollouts_per_pass(problem, run.config.env.group_size) for problem in problems}
    waiting = [p for p in problems for _ in range(run.curriculum.finished(p.id), wanted[p.id])]
    total = sum(wanted.values())
    run.progress = Progress("rollouts", total - len(waiting), total)

    async def work(queue: Iterator[Problem]) -> None:
        for problem in queue:
            _settle(run, await (hooks.collect or run.collect)(problem), on_kept)
            if problem.id in run.train.unaudited:
                waiting.append(problem)
            else:
                run.progress.done += 1

    for _ in range(2):  # the second time, those that could not be audited
        queue, waiting = iter(waiting), []
        await run_all(work(queue) for _ in range(run.workers))
    if waiting:
        raise HostError(f"{', '.join({p.id: p for p in waiting})} could not be audited. {run.folder.how_to_go_on}")


async def _until_enough(run: Run, on_kept: OnKept, hooks: Hooks) -> None:
    env, total = run.config.env, run.monitor.total
    run.progress = Progress("groups", total.kept, env.total_steps)
    expected = drops_in_a_row = 0

    async def work() -> None:
        nonlocal expected, drops_in_a_row
        while total.kept + expected < env.total_steps:
            expected += env.max_turns
            groups = await (hooks.collect or run.collect)(await hooks.draw() if hooks.draw else run.draw())
            expected -= env.max_turns
            usable = [group for group in groups if group.data]
            surplus = {id(group) for group in usable[env.total_steps - total.kept :]}
            _settle(run, [g.dropped(DropCause.SURPLUS) if id(g) in surplus else g for g in groups], on_kept)
            run.progress.done = total.kept
            drops_in_a_row = 0 if usable else drops_in_a_row + (len(groups) or bool(hooks.collect))
            if drops_in_a_row >= _MAX_DROPS_IN_A_ROW:
                raise HostError(f"{drops_in_a_row} groups in a row were dropped. {_causes(run)}")

    await run_all(work() for _ in range(run.workers))


def _settle(run: Run, groups: Sequence[Group], on_kept: OnKept) -> None:
    before = run.monitor.total.kept
    run.settle(groups)
    on_kept([group for group in groups if group.data])
    if run.monitor.total.kept // _GROUPS_PER_REPORT > before // _GROUPS_PER_REPORT:
        run.report()


def _causes(run: Run) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in run.monitor.total.dropped.most_common())
    return f"Causes: {causes}. The samples are in {run.folder.path}."
