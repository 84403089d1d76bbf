"""Running coroutines side by side, and doing identical work once."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Results in order. Unlike `gather`, the first failure stops the others before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.run`, it leaves the caller's current event loop as it was."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


class SharedCalls(Generic[T]):
    """Callers with one key share one task, which is cancelled when the last of them leaves. Recent results are kept."""

    def __init__(self, capacity: int = 0, keep: Callable[[T], bool] = lambda _: True) -> None:
        self._capacity, self._keep = capacity, keep
        self._results: OrderedDict[Hashable, T] = OrderedDict()
        self._running: dict[Hashable, asyncio.Task[T]] = {}
        self._waiters: Counter[Hashable] = Counter()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._results or key in self._running

    async def call(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        if key not in self._running:
            self._running[key] = asyncio.create_task(work())
        task = self._running[key]
        self._waiters[key] += 1
        try:
            result = await asyncio.shield(task)
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key], self._running[key]
                if task.cancel():
                    await asyncio.wait([task])
        if self._keep(result):
            self._results[key] = result
            if len(self._results) > self._capacity:
                self._results.popitem(last=False)
        return result

    async def cancel(self) -> None:
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
