"""Stopping in good order."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from typing import Any

from kernelbench_env.system.tasks import run_blocking

logger = logging.getLogger(__name__)


def run_until_signal(command: Coroutine[Any, Any, int]) -> int:
    """A signal cancels the command once, so that it leaves its `async with` blocks and they end their processes."""
    received: list[signal.Signals] = []

    async def supervise() -> int:
        task = asyncio.create_task(command)

        def stop(number: signal.Signals) -> None:
            logger.info("Still stopping." if received else f"Stopping on {number.name}.")
            if not received:
                received.append(number)
                task.cancel()

        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup asks to outlive a hang-up
                loop.add_signal_handler(number, stop, number)
        try:
            return await task
        except asyncio.CancelledError:
            if not received:
                raise
            return 128 + received[0]

    return run_blocking(supervise())


def stop_at_once_on_signals() -> None:
    """The loop hears a signal only while a command awaits. These never do, and have no processes to end."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.remove_signal_handler(number)
