"""The scorer that `scorer: modal` opens."""

import asyncio
import contextlib
import json
import time
import zlib
from typing import Any

import modal
from modal import exception as failures

from kernelbench_env import __version__
from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.languages import language_for
from kernelbench_env.scorers import wire
from kernelbench_env.scorers.modal import deployment
from kernelbench_env.scorers.remote import RemoteScorer, Transient

FORGET_SECONDS = 600.0  # a container that has been silent this long has been scaled down

_SENT = {"language", "protocol", "precision", "baseline", "shapes", "run_timeout", "build_timeout"}
_TRANSIENT = (
    failures.InternalFailure,
    failures.ServiceError,
    failures.InternalError,
    failures.ConnectionError,
    failures.ResourceExhaustedError,
    OSError,
)
_WORTH_ONE_MORE = (failures.FunctionTimeoutError, failures.OutputExpiredError, failures.RemoteError)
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
        options: dict[str, Any] = {"max_containers": settings.max_devices} if settings.max_devices else {}
        if settings.gpu_type:  # the three are one message, which replaces the deployed one
            gpu = deployment.pinned(settings.gpu_type)
            options |= {"gpu": gpu, "cpu": deployment.WORKER_CORES, "memory": deployment.WORKER_MEMORY_MIB}
        workers = modal.Cls.from_name(deployment.app_name(), "Worker")
        # Each set of rules gets containers of its own.
        self._worker = (workers.with_options(**options) if options else workers)(settings=json.dumps(values))
        self._containers: dict[str, tuple[str, float]] = {}

    async def _send(self, request: wire.Request) -> wire.Reply:
        try:
            envelope = await self._call(zlib.compress(request.model_dump_json().encode()))
        except _TRANSIENT as error:
            raise Transient(_describe(error)) from None
        except failures.Error as error:
            if isinstance(error, _WORTH_ONE_MORE) and not isinstance(error, failures.FunctionCallError):
                raise Transient(_describe(error), attempts=2) from None
            raise HostError(f"{_describe(error)} {_ADVICE.get(type(error), '')}".strip()) from None
        if not isinstance(envelope, dict) or not envelope.keys() & {"reply", "refused", "faulted"}:
            raise HostError("The deployed app is not this version's. Run `modal deploy modal_deploy.py` again.")
        wire.require_version(client=__version__, scorer=str(envelope.get("version")))
        if "refused" in envelope:
            raise InputError(str(envelope["refused"]))
        container = str(envelope.get("container"))
        if "faulted" in envelope:
            self._note(container, OUT_OF_SERVICE)
            raise Transient(f"Modal container {container} was retired: {envelope['faulted']}")
        reply = wire.read_reply(envelope["reply"])
        self._note(container, next(iter(reply.states.values()), "idle"))
        return reply

    async def _call(self, payload: bytes) -> object:
        if len(payload) > deployment.MAX_SPAWN_BYTES:  # otherwise spawned, since only such a call can be cancelled
            return await self._worker.answer.remote.aio(payload)
        spawning = asyncio.ensure_future(self._worker.answer.spawn.aio(payload))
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
