"""Decides which of several judges, builders or containers gets each call, so that siblings meet and form a batch.

An idle taker gets work first. Otherwise a call joins its siblings, which are the calls with the same key. What no taker
has room for waits here, where the first to be free can still get it.
"""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kernelbench_env.engine.judge_pool import STREAK
from kernelbench_env.judge.jobs import MOST_SIBLINGS

CHECK_SECONDS = 5.0


@dataclass(eq=False, kw_only=True)
class Taker:
    calls: Counter[str] = field(default_factory=Counter)  # by key
    loaded: str = ""  # its latest call's key
    streak: int = 0  # calls that it has taken out of turn since it last took one in turn


T = TypeVar("T", bound=Taker)


class HandOut(Generic[T]):
    def __init__(self, ready: Callable[[], Sequence[T]], most_calls: int, most_keys: int) -> None:
        """`ready` gives those that take calls now. The limits are for each of them."""
        self._ready, self._most_calls, self._most_keys = ready, most_calls, most_keys
        self._waiting: dict[str, deque[asyncio.Future[T]]] = {}  # the first key has its turn

    @property
    def queue_depth(self) -> int:
        return sum(map(len, self._waiting.values()))

    @contextlib.asynccontextmanager
    async def place(self, key: str, check: Callable[[], None]) -> AsyncIterator[T]:
        """Holds a place with one taker. `check` is called at once and during the wait, which it can end by raising."""
        place: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, deque()).append(place)
        try:
            while not place.done():
                check()
                self.fill()
                if not place.done():
                    await asyncio.wait([place], timeout=CHECK_SECONDS)
            yield place.result()
        finally:
            if place.done():
                place.result().calls -= Counter([key])
            else:
                self._waiting[key].remove(place)
                if not self._waiting[key]:
                    del self._waiting[key]
            self.fill()

    def fill(self) -> None:
        """Also to be called when a taker has become ready."""
        while self._waiting and (offers := [(taker, key) for taker in self._ready() for key in self._wanted(taker)]):
            taker, key = min(offers, key=lambda offer: _rank(*offer))
            taker.streak = 0 if key == next(iter(self._waiting)) else taker.streak + 1
            taker.calls[key] += 1
            taker.loaded = key
            places = self._waiting.pop(key)
            places.popleft().set_result(taker)
            if places:  # to the back, so that another taker takes up another problem
                self._waiting[key] = places

    def _wanted(self, taker: T) -> list[str]:
        if taker.calls.total() >= self._most_calls:
            return []
        own = (*taker.calls, taker.loaded) if taker.streak < STREAK else ()
        keys = [key for key in (*own, next(iter(self._waiting))) if key in self._waiting]
        return [key for key in keys if key in taker.calls or len(taker.calls) < self._most_keys]


def _rank(taker: Taker, key: str) -> tuple[bool, bool, int, bool]:
    begins_a_batch = taker.calls[key] % MOST_SIBLINGS == 0
    return bool(taker.calls), begins_a_batch, taker.calls.total(), key != taker.loaded
