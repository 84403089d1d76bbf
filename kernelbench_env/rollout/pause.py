"""Holds training rollouts back while the scorer fails on most of them, since sampling would only be wasted."""

import asyncio
import logging
import time
from collections import deque

from kernelbench_env.errors import HostError

logger = logging.getLogger(__name__)

ROLLOUTS = 6  # enough that one broken problem does not pause a run
PROBE_SECONDS = 30.0
GIVE_UP_SECONDS = 600.0


class Pause:
    def __init__(self) -> None:
        self._shares: deque[float] = deque(maxlen=ROLLOUTS)
        self._since: float | None = None
        self._reason = ""
        self._probing = asyncio.Lock()

    def note(self, failures: list[str], total: int) -> None:
        """Takes a rollout's number of samples, and the feedback of those that are unscored."""
        self._shares.append(share := len(failures) / total)
        self._reason = failures[-1] if failures else self._reason
        if self._since is not None and share <= 0.5:
            logger.info("Scoring works again, so the run goes on.")
            self._since = None
            self._shares.clear()
        elif self._since is None and len(self._shares) == ROLLOUTS and sum(self._shares) > ROLLOUTS / 2:
            self._since = time.monotonic()
            logger.warning(
                "Pausing, since %.0f%% of the latest samples are unscored. One rollout is tried every %g s. %s",
                100 * sum(self._shares) / ROLLOUTS,
                PROBE_SECONDS,
                self._reason,
            )

    async def wait(self) -> None:
        """During a pause, lets one rollout through now and then, to find out whether the fault has passed."""
        async with self._probing:
            if self._since is not None:
                await asyncio.sleep(PROBE_SECONDS)
            if self._since is not None and time.monotonic() - self._since > GIVE_UP_SECONDS:
                raise HostError(f"Most samples have been unscored for {GIVE_UP_SECONDS:g} s. {self._reason}")
