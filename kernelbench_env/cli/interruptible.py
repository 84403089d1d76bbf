"""For commands that only read and write files."""

import asyncio
import signal


def stop_at_once_on_signals() -> None:
    """The loop hears a signal only while a command awaits. These never do, and have no processes to end."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.remove_signal_handler(number)
