"""The Python API for code that is not async."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from kernelbench_env.errors import InputError
from kernelbench_env.integrations.grader import Grade, Grader, open_grader, read_settings
from kernelbench_env.problem import Problem
from kernelbench_env.runs.records import Message
from kernelbench_env.tasks import run_all

T = TypeVar("T")


class BlockingGrader:
    """A Grader on a thread of its own, used with `with`. Any thread may call it, even one that runs an event loop."""

    def __init__(self, config: str | Path | None = None, **settings: Any) -> None:
        self.settings = read_settings(config, settings)
        self._arguments = config, settings
        self._stack = ExitStack()
        self._open: tuple[BlockingPortal, Grader] | None = None

    def __enter__(self) -> Self:
        if self._open:
            raise InputError("This BlockingGrader is already open.")
        config, settings = self._arguments
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            self._open = portal, stack.enter_context(portal.wrap_async_context_manager(open_grader(config, **settings)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._open = None
        self._stack.close()

    @property
    def left_out(self) -> dict[str, str]:
        return self._opened()[1].left_out

    def problems(self, held_out: bool = False) -> list[Problem]:
        return self._call(lambda grader: grader.problems(held_out))

    def messages(self, problem: Problem | str) -> list[Message]:
        return self._opened()[1].messages(problem)

    def grade(self, problem: Problem | str, completion: str, tokens: int = 0, *, turn: int = 1) -> Grade:
        return self._call(lambda grader: grader.grade(problem, completion, tokens, turn=turn))

    def grade_group(
        self, problem: Problem | str, completions: Sequence[str], tokens: Sequence[int] | None = None
    ) -> list[Grade]:
        return self._call(lambda grader: grader.grade_group(problem, completions, tokens))

    def grade_groups(
        self, groups: Sequence[tuple[Problem | str, Sequence[str], Sequence[int] | None]]
    ) -> list[list[Grade]]:
        """`grade_group` for each set of arguments, all at once, which keeps every device and compiler busy."""
        return self._call(lambda grader: run_all(grader.grade_group(*group) for group in groups))

    def _opened(self) -> tuple[BlockingPortal, Grader]:
        if not self._open:
            raise InputError("Use the BlockingGrader inside its `with` block.")
        return self._open

    def _call(self, work: Callable[[Grader], Awaitable[T]]) -> T:
        portal, grader = self._opened()
        future = portal.start_task_soon(work, grader)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C stops the work too
