"""HTTP to the Atropos API."""

import asyncio
import gzip
import json
from typing import Any

import aiohttp

from kernelbench_env.settings.urls import without_credentials

API_ERRORS = (aiohttp.ClientError, TimeoutError)

_SECONDS = 10
_SENDING_SECONDS = 300


class TrainerApi:
    def __init__(self, url: str) -> None:
        self._url = url
        self.shown = without_credentials(url)

    async def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        return await self._request(method, path, _SECONDS, json=body)

    async def send(self, groups: list[dict[str, Any]]) -> None:
        body = await asyncio.to_thread(lambda: gzip.compress(json.dumps(groups).encode(), compresslevel=1))
        headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        await self._request("POST", "/scored_data_list", _SENDING_SECONDS, data=body, headers=headers)

    async def _request(self, method: str, path: str, seconds: float, **options: Any) -> Any:
        timeout = aiohttp.ClientTimeout(seconds)
        async with aiohttp.request(
            method, self._url + path, timeout=timeout, raise_for_status=True, **options
        ) as reply:
            return await reply.json()
