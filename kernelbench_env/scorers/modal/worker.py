"""A container's scorer. It takes many submissions at once, so its GPU judges some while its cores build others."""

import asyncio
import contextlib
import json
import logging
import os
import zlib
from typing import Any

import modal.exception
import modal.experimental
from pydantic import ValidationError

from kernelbench_env import __version__, scorers
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers import wire
from kernelbench_env.scorers.modal.deployment import MAX_SPAWN_BYTES

logger = logging.getLogger(__name__)

LAST_REPLIES_SECONDS = 5.0
_ERROR_CHARS = 1500


class Worker:
    """Failures travel as data. Modal would restart a container that raised at its start, without end."""

    def __init__(self) -> None:
        self._exit = contextlib.AsyncExitStack()
        self._failure: HostError | InputError | None = None
        self._retired = False

    async def start(self, settings: str) -> None:
        try:
            self._settings = ScoringSettings.model_validate_json(settings)
            self._scorer = await self._exit.enter_async_context(scorers.open_scorer(self._settings))
        except ValidationError as invalid:
            self._failure = InputError(f"The deployed app does not take these settings. Deploy it again.\n{invalid}")
        except (HostError, InputError) as error:
            self._failure = error
        else:
            self._exit.callback(asyncio.create_task(self._watch()).cancel)

    async def close(self) -> None:
        await self._exit.aclose()

    async def answer(self, payload: bytes) -> dict[str, str | bytes]:
        """One of `reply`, `refused` (no container would accept it) and `faulted` (another container may)."""
        container = os.environ.get("MODAL_TASK_ID", "worker")
        envelope: dict[str, str | bytes] = {"version": __version__, "container": container}
        try:
            request = wire.read_request(zlib.decompress(payload))
            if self._failure:
                raise self._failure
            return envelope | {"reply": _inline(await wire.answer(self._scorer, self._settings, request))}
        except InputError as error:
            return envelope | {"refused": str(error)[:_ERROR_CHARS]}
        except HostError as error:
            await self._retire(str(error))
            return envelope | {"faulted": str(error)[:_ERROR_CHARS]}

    def web_app(self) -> Any:
        from kernelbench_env.scorers.service.app import create_app

        if self._failure:
            raise self._failure
        return create_app(self._scorer, self._settings, token=None, behind_proxy=True)

    async def _watch(self) -> None:
        while set(self._scorer.device_states().values()) != {OUT_OF_SERVICE}:
            await asyncio.sleep(1)
        await self._retire("its device keeps failing a known-good kernel.")

    async def _retire(self, reason: str) -> None:
        if self._retired:
            return
        self._retired = True
        logger.error("Retiring this container: %s", reason)
        try:
            await modal.experimental.stop_fetching_inputs.aio()
        except modal.exception.Error:  # a restricted container may not be allowed to ask
            asyncio.get_running_loop().call_later(LAST_REPLIES_SECONDS, os._exit, 1)


def _inline(reply: wire.Reply) -> bytes:
    """Small enough for a spawned call to return. A submission has a hand in some of its texts, so those give way."""
    text, chars = reply.model_dump_json(), MAX_SPAWN_BYTES
    fields = json.loads(text)
    while len(packed := zlib.compress(text.encode())) > MAX_SPAWN_BYTES and chars:
        chars //= 2
        shortened = {key: _shortened(fields[key], chars) for key in ("verdict", "audit")}
        text = json.dumps(fields | shortened, ensure_ascii=False)
    return packed


def _shortened(value: Any, chars: int) -> Any:
    if isinstance(value, list):
        return [_shortened(item, chars) for item in value]
    if isinstance(value, dict):
        texts = ("feedback", "reason", "name")
        return {key: item[:chars] if key in texts else _shortened(item, chars) for key, item in value.items()}
    return value
