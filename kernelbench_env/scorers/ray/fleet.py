"""Actors of one kind that take calls from one queue.

A call is with one actor at a time, and goes to another only after Ray has said that the first is lost, so it has
exactly one result. An actor that Ray has restarted takes no call until it has been started and checked again.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError, KernelBenchEnvError
from kernelbench_env.scorers.hand_out import HandOut, Taker
from kernelbench_env.scorers.ray.actors import Restarted, Started
from kernelbench_env.verdict import DeviceInfo

logger = logging.getLogger(__name__)

LOSSES = 3
# With no actor ready for this long, the run stops. A node's first start compiles headers.
PATIENCE_SECONDS = 900.0
# Once one actor is ready, the start waits this long for the rest. Later ones join as they come.
GRACE_SECONDS = 30.0
PROBLEMS_EACH = 2  # the second's batch is there when the first's ends


class CallFailed(HostError):
    """This call failed, but the fleet can take others."""


@dataclass(eq=False)
class Member(Taker):
    label: str
    actor: Any
    started: Started | None = None  # None until it is ready
    failure: str = ""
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
        self._role, self._hand_out = role, HandOut(self._ready, calls_each, PROBLEMS_EACH)
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._device: DeviceInfo | None = None
        self._last_ready = time.monotonic()

    @property
    def queue_depth(self) -> int:
        return self._hand_out.queue_depth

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
            async with self._hand_out.place(key, self._require_hope) as member:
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
        self._hand_out.fill()

    def _require_same_model(self, member: Member) -> None:
        device = member.started and member.started.device
        if device and self._device and device.name != self._device.name:
            self.retire(member, f"speeds on {device.name} cannot be compared with those on {self._device.name}.")

    def _require_hope(self) -> None:
        if self._ready():
            self._last_ready = time.monotonic()
        elif all(member.failure for member in self.members):
            raise HostError(f"No {self._role} is left in service. {self.members[0].failure}")
        elif time.monotonic() - self._last_ready > PATIENCE_SECONDS:
            raise HostError(f"Ray has started no {self._role} in {PATIENCE_SECONDS:g} s. `ray status` says why.")

    def _ready(self) -> list[Member]:
        return [member for member in self.members if member.started and not member.failure]
