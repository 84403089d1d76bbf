"""Actors of one kind that take calls from one queue.

A call is with one actor at a time, and goes to another only after Ray has said that the first is lost, so it has
exactly one result. An actor that Ray has restarted takes no call until it has been started and checked again.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE, STREAK
from kernelbench_env.errors import HostError, KernelBenchEnvError
from kernelbench_env.scorers.ray.actors import Restarted, Started
from kernelbench_env.verdict import DeviceInfo

logger = logging.getLogger(__name__)

LOSSES = 3
# With no actor ready for this long, the run stops. A node's first start compiles headers.
PATIENCE_SECONDS = 900.0
# Once one actor is ready, the start waits this long for the rest. Later ones join as they come.
GRACE_SECONDS = 30.0


class CallFailed(HostError):
    """This call failed, but the fleet can take others."""


@dataclass(eq=False)
class Member:
    label: str
    actor: Any
    started: Started | None = None  # None until it is ready
    failure: str = ""
    calls: int = 0
    key: str = ""
    streak: int = 0
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def state(self) -> str:
        if self.failure:
            return OUT_OF_SERVICE
        return "starting" if self.started is None else "busy" if self.calls else "idle"


class Fleet:
    def __init__(self, role: str, actors: Sequence[Any], calls_each: int) -> None:
        self.members = [Member(f"{role} {n}", actor) for n, actor in enumerate(actors)]
        self.losses = 0
        self._role, self._calls_each = role, calls_each
        self._waiting: dict[str, deque[asyncio.Future[Member]]] = {}  # by key, oldest first
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._device: DeviceInfo | None = None
        self._last_ready = time.monotonic()

    @property
    def queue_depth(self) -> int:
        return sum(map(len, self._waiting.values()))

    async def start(self) -> DeviceInfo | None:
        """For judges, gives the model of device that most of them have. The others are left out."""
        for member in self.members:
            self._check(member)
        logger.info("Waiting for Ray to place and start %d x %s.", len(self.members), self._role)
        while not any(member.started for member in self.members):
            self._require_hope()
            await asyncio.sleep(0.1)
        await asyncio.wait(self._tasks.values(), timeout=GRACE_SECONDS)
        devices = [member.started.device for member in self.members if member.started and member.started.device]
        if devices:
            name = Counter(device.name for device in devices).most_common(1)[0][0]
            self._device = next(device for device in devices if device.name == name)
            for member in self.members:
                self._require_same_model(member)
        return self._device

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        closing = [member.actor.close.remote() for member in self.members if member.started]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), 20)
        for member in self.members:
            ray.kill(member.actor)

    async def call(self, key: str, method: str, *arguments: object) -> tuple[Member, Any]:
        """Calls with one key go to one actor where they can. Raises HostError when no actor is left."""
        for _ in range(LOSSES):
            member = await self._acquire(key)
            started = member.started
            reference = getattr(member.actor, method).remote(*arguments)
            try:
                answer = await reference
            except asyncio.CancelledError:
                ray.cancel(reference)
                raise
            except RayError as error:
                if isinstance(error, RayTaskError) and not isinstance(error.cause, Restarted):
                    if not member.failure:
                        raise CallFailed(f"{member.label}: {error.cause}") from None
                else:
                    self._lose(member, started)
            else:
                member.metrics = answer.metrics
                # A call on its way during a restart may have reached the new actor before its check.
                if self._device is None or answer.device == self._device.name:
                    return member, answer.value
            finally:
                self._release(member)
        raise CallFailed(f"Its {self._role} was lost {LOSSES} times.")

    def retire(self, member: Member, reason: str) -> None:
        """The actor stays alive, holding its GPU, or Ray would give that to the next judge."""
        if not member.failure:
            where = f" on {member.started.host}" if member.started else ""
            logger.error("%s%s is out of service: %s", member.label, where, reason)
            member.failure = reason

    def _lose(self, member: Member, started: Started | None) -> None:
        self.losses += 1
        if started is None or member.started is not started:  # another call has noticed already
            return
        logger.warning("Lost %s on %s. Its work goes elsewhere, and Ray restarts it.", member.label, started.host)
        self._last_ready = time.monotonic()
        # The whole node may be gone, and its other actors would each cost a call one of its tries.
        for neighbour in self.members:
            if neighbour.started and neighbour.started.node == started.node and not neighbour.failure:
                self._check(neighbour)

    def _check(self, member: Member) -> None:
        member.started = None
        self._tasks[member] = asyncio.create_task(self._bring_up(member))

    async def _bring_up(self, member: Member) -> None:
        while not (member.started or member.failure):
            try:
                member.started = await member.actor.start.remote()
            except RayTaskError as error:
                known = isinstance(error.cause, KernelBenchEnvError | OSError)
                self.retire(member, str(error.cause) if known else str(error))
            except ActorUnavailableError:
                await asyncio.sleep(1)
            except RayError as error:
                if getattr(error, "actor_init_failed", False):
                    self.retire(member, f"Is this version of kernelbench-env installed on every node? {error}")
                else:
                    await asyncio.sleep(1)
        self._require_same_model(member)
        self._hand_out(member)

    def _require_same_model(self, member: Member) -> None:
        device = member.started and member.started.device
        if device and self._device and device.name != self._device.name:
            self.retire(member, f"speeds on {device.name} cannot be compared with those on {self._device.name}.")

    def _require_hope(self) -> None:
        if any(member.started and not member.failure for member in self.members):
            self._last_ready = time.monotonic()
        elif all(member.failure for member in self.members):
            raise HostError(f"No {self._role} is left in service. {self.members[0].failure}")
        elif time.monotonic() - self._last_ready > PATIENCE_SECONDS:
            raise HostError(f"Ray has started no {self._role} in {PATIENCE_SECONDS:g} s. `ray status` says why.")

    def _has_room(self, member: Member) -> bool:
        return bool(member.started) and not member.failure and member.calls < self._calls_each

    async def _acquire(self, key: str) -> Member:
        if free := list(filter(self._has_room, self.members)):
            return self._assign(min(free, key=lambda member: (member.calls, member.key != key)), key)
        place: asyncio.Future[Member] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, deque()).append(place)
        try:
            while not place.done():
                self._require_hope()
                await asyncio.wait([place], timeout=5)
            return place.result()
        except BaseException:
            if place.done():
                self._release(place.result())
            else:
                self._waiting[key].remove(place)
                if not self._waiting[key]:
                    del self._waiting[key]
            raise

    def _assign(self, member: Member, key: str) -> Member:
        member.streak = member.streak + 1 if key == member.key and member.streak < STREAK else 1
        member.calls, member.key = member.calls + 1, key
        return member

    def _release(self, member: Member) -> None:
        member.calls -= 1
        self._hand_out(member)

    def _hand_out(self, member: Member) -> None:
        while self._waiting and self._has_room(member):
            key = member.key if member.key in self._waiting and member.streak < STREAK else next(iter(self._waiting))
            places = self._waiting.pop(key)
            places.popleft().set_result(self._assign(member, key))
            if places:  # to the back, so that another actor takes up another problem
                self._waiting[key] = places
