"""The environment, running beside the code that plays its trainer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from kernelbench_env.env import KernelBenchEnv


@asynccontextmanager
async def serving(env: KernelBenchEnv) -> AsyncIterator[Callable[[], bool]]:
    """Yields a function that says whether it is still running."""
    task = asyncio.create_task(env.env_manager())
    try:
        yield lambda: not task.done()
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def until(condition: Callable[[], object], alive: Callable[[], bool]) -> None:
    while not condition():
        assert alive()
        await asyncio.sleep(0.05)
