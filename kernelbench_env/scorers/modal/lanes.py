"""Modal's router would scatter siblings, so the client addresses each container itself, through a lane of its own.

Modal starts a lane's container at its first call, replaces it if it is lost, and stops it once it is left alone. So the
client scales up by waking another lane, and down by sending one nothing more.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from kernelbench_env.scorers.hand_out import HandOut, Taker
from kernelbench_env.scorers.modal.deployment import MAX_INPUTS, SCALEDOWN_SECONDS, TARGET_INPUTS

LULL_SECONDS = 60.0  # for which a lane stays in use after the load last called for it


@dataclass(eq=False)
class Lane(Taker):
    worker: Any
    heard_at: float = -math.inf  # from a container that is fit to score
    needed_at: float = -math.inf
    waking: asyncio.Task[None] | None = None

    @property
    def is_awake(self) -> bool:
        return time.monotonic() - self.heard_at < SCALEDOWN_SECONDS

    @property
    def is_needed(self) -> bool:
        return time.monotonic() - self.needed_at < LULL_SECONDS


class Lanes:
    def __init__(self, workers: Sequence[Any], greet: Callable[[Lane], Coroutine[Any, Any, None]]) -> None:
        """`greet` asks a lane for a reply. Like every call, it sets `heard_at`."""
        self._lanes, self._greet = [Lane(worker) for worker in workers], greet
        self._hand_out = HandOut(self._ready, MAX_INPUTS, TARGET_INPUTS)

    @property
    def queue_depth(self) -> int:
        return self._hand_out.queue_depth

    @property
    def liveliest(self) -> Lane:
        return max(self._lanes, key=lambda lane: lane.heard_at)

    def place(self, key: str) -> contextlib.AbstractAsyncContextManager[Lane]:
        return self._hand_out.place(key, self._scale)

    async def close(self) -> None:
        tasks = [lane.waking for lane in self._lanes if lane.waking]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _ready(self) -> list[Lane]:
        """No call waits for a container to start while another could take it."""
        return [lane for lane in self._lanes if lane.is_needed and lane.is_awake] or [self.liveliest]

    def _scale(self) -> None:
        load = self.queue_depth + sum(lane.calls.total() for lane in self._lanes)
        for lane in self._lanes[: math.ceil(load / TARGET_INPUTS)]:
            lane.needed_at = time.monotonic()
            if not lane.is_awake and (lane.waking is None or lane.waking.done()):
                lane.waking = asyncio.create_task(self._wake(lane))

    async def _wake(self, lane: Lane) -> None:
        await self._greet(lane)
        self._hand_out.fill()
        if not lane.is_awake:  # left alone, an unfit container is stopped, and the next try gets another
            await asyncio.sleep(SCALEDOWN_SECONDS + LULL_SECONDS)
