"""The scorer that `scorer: modal` opens."""

import asyncio
import contextlib
import json
import logging
import math
import time
import zlib
from functools import partial
from typing import Any

import modal
from modal import exception as failures

from kernelbench_env import __version__
from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.languages import language_for
from kernelbench_env.scorers import wire
from kernelbench_env.scorers.modal import deployment
from kernelbench_env.scorers.modal.lanes import Lane, Lanes
from kernelbench_env.scorers.remote import RemoteScorer, Transient

logger = logging.getLogger(__name__)

MAX_REPLY_BYTES = 1 << 24  # unpacked
FORGET_SECONDS = 600.0  # a container that has been silent this long has been scaled down

_SENT = {*wire.Rules.model_fields, "run_timeout", "build_timeout"}
_TRANSIENT = (
    failures.InternalFailure,
    failures.ServiceError,
    failures.InternalError,
    failures.ConnectionError,
    failures.ResourceExhaustedError,
    OSError,
)
_WORTH_ONE_MORE = (failures.FunctionTimeoutError, failures.OutputExpiredError, failures.RemoteError)
_REDEPLOY = "The deployed app is not this version's. Run `modal deploy modal_deploy.py` again."
_ADVICE: dict[type, str] = {
    failures.AuthError: "Log in with `modal setup`.",
    failures.NotFoundError: "Deploy the workers with `modal deploy modal_deploy.py`.",
}


class ModalScorer(RemoteScorer):
    def device_states(self) -> dict[str, str]:
        """Each container's, as of its latest reply."""
        return {container: state for container, (state, _) in self._containers.items()}

    async def _connect(self) -> None:
        settings = self._settings
        if settings.devices not in ("auto", "cpu"):
            raise InputError(
                "devices: Modal chooses the GPUs. Say which kind with gpu_type, how many with max_devices."
            )
        if settings.gpu_type and deployment.gpu_count(settings.gpu_type) != 1:
            raise InputError("gpu_type: expected a GPU's name, without a count. Each worker has one GPU.")
        deployment.refuse_pickles()
        values = settings.model_dump(include=_SENT) | {
            # Named, so that a worker whose GPU is missing fails and does not score on its CPU.
            "language": language_for(settings, gpu=settings.devices != "cpu").name,
            "devices": settings.devices,
            "build_workers": settings.build_workers or deployment.WORKER_CORES,
        }
        workers = modal.Cls.from_name(deployment.app_name(), "Worker")
        if settings.gpu_type:  # the three are one message, which replaces the deployed one
            gpu = deployment.pinned(settings.gpu_type)
            workers = workers.with_options(gpu=gpu, cpu=deployment.WORKER_CORES, memory=deployment.WORKER_MEMORY_MIB)
        # Each set of rules gets containers of its own. The first names no lane, so that any release can answer it.
        worker = partial(workers, settings=json.dumps(values))
        others = range(1, settings.max_devices or deployment.MAX_CONTAINERS)
        self._lanes = Lanes([worker(), *(worker(lane=number) for number in others)], self._greet)
        self._exit.push_async_callback(self._lanes.close)
        self._containers: dict[str, tuple[str, float]] = {}
        self._model = ""  # of the first device to answer

    def _metrics(self) -> dict[str, float]:
        metrics = super()._metrics()
        return metrics | {"queue_depth": metrics.get("queue_depth", 0) + self._lanes.queue_depth}

    async def _send(self, request: wire.Request) -> wire.Reply:
        if request.problem is None:
            return await self._exchange(self._lanes.liveliest, request)
        async with self._lanes.place(request.problem.digest) as lane:
            return await self._exchange(lane, request)

    async def _greet(self, lane: Lane) -> None:
        try:
            await self._exchange(lane, wire.Request(rules=self._rules))
        except (Transient, KernelBenchEnvError) as failure:
            logger.warning("A container could not be started. %s", failure)

    async def _exchange(self, lane: Lane, request: wire.Request) -> wire.Reply:
        try:
            envelope = await self._call(lane.worker, zlib.compress(request.model_dump_json().encode()))
        except _TRANSIENT as error:
            raise Transient(_describe(error)) from None
        except failures.Error as error:
            if isinstance(error, _WORTH_ONE_MORE) and not isinstance(error, failures.FunctionCallError):
                raise Transient(_describe(error), attempts=2) from None
            raise HostError(f"{_describe(error)} {_ADVICE.get(type(error), '')}".strip()) from None
        if not isinstance(envelope, dict) or not envelope.keys() & {"reply", "refused", "faulted"}:
            raise HostError(_REDEPLOY)
        wire.require_version(client=__version__, scorer=str(envelope.get("version")))
        if "refused" in envelope:
            raise InputError(str(envelope["refused"]))
        container = str(envelope.get("container"))
        if "faulted" in envelope:
            lane.heard_at = -math.inf
            self._note(container, OUT_OF_SERVICE)
            raise Transient(f"Modal container {container} was retired: {envelope['faulted']}")
        try:
            reply = wire.read_reply(zlib.decompressobj().decompress(envelope["reply"], MAX_REPLY_BYTES))
        except (TypeError, zlib.error):
            raise HostError(_REDEPLOY) from None
        self._model = self._model or reply.device.name
        lane.heard_at = time.monotonic() if reply.device.name == self._model else -math.inf
        self._note(container, next(iter(reply.states.values()), "idle"))
        return reply

    async def _call(self, worker: Any, payload: bytes) -> object:
        if len(payload) > deployment.MAX_SPAWN_BYTES:  # otherwise spawned, since only such a call can be cancelled
            return await worker.answer.remote.aio(payload)
        spawning = asyncio.ensure_future(worker.answer.spawn.aio(payload))
        try:
            return await (await asyncio.shield(spawning)).get.aio()
        except asyncio.CancelledError:
            with contextlib.suppress(failures.Error, OSError):
                async with asyncio.timeout(10):
                    await (await spawning).cancel.aio()
            raise

    def _note(self, container: str, state: str) -> None:
        now = time.monotonic()
        self._containers = {name: seen for name, seen in self._containers.items() if now - seen[1] < FORGET_SECONDS}
        self._containers[container] = (state, now)


def _describe(error: Exception) -> str:
    return f"Modal: {type(error).__name__}: {error}".strip(": ")
