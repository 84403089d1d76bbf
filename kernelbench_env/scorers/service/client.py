"""Scoring through a `scorer` service."""

import asyncio
import contextlib
import random
import socket

import httpx

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers import wire
from kernelbench_env.scorers.remote import RemoteScorer, Transient
from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, read_token

MAX_CONNECTIONS = 512
# Modal's proxy holds a request for 150 s while a container starts, and then redirects it.
HEALTH_SECONDS = 180.0

_PROXY_HEADERS = {"Modal-Key": "KERNELBENCH_ENV_MODAL_KEY", "Modal-Secret": "KERNELBENCH_ENV_MODAL_SECRET"}
# A queued request is silent for minutes. These tell that from a host that has vanished.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}.items()
    if hasattr(socket, name)
]


class ServiceScorer(RemoteScorer):
    async def _connect(self) -> None:
        try:
            self._url = httpx.URL(self._settings.scorer)
        except httpx.InvalidURL as error:
            raise InputError(f"scorer: {error}") from None
        if self._url.userinfo:
            raise InputError(f"scorer: a URL is stored with the run, so it takes no password. Set {TOKEN_VARIABLE}.")
        headers = {name: value for name, variable in _PROXY_HEADERS.items() if (value := read_token(variable))}
        if token := read_token():
            headers["Authorization"] = f"Bearer {token}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)  # httpx's own queue slows down with its length
        self._http = httpx.AsyncClient(
            base_url=self._url,
            headers=headers | {"Content-Type": "application/json"},
            timeout=httpx.Timeout(60, connect=10, read=None),
            transport=httpx.AsyncHTTPTransport(limits=limits, socket_options=_KEEP_ALIVE),
        )
        self._exit.push_async_callback(self._http.aclose)

    async def _send(self, request: wire.Request) -> wire.Reply:
        async with self._slots if request.problem else contextlib.nullcontext():
            try:
                while (response := await self._exchange(request)).status_code == 429:
                    self._note_retry(self._failure(response))
                    await asyncio.sleep(random.uniform(0.5, 1.5))  # a full queue uses up no tries
            except httpx.RequestError as error:
                reason = str(error) or type(error).__name__
                attempts = {"attempts": 1} if isinstance(error, httpx.ReadTimeout) else {}
                raise Transient(f"Cannot reach the scorer at {self._url}: {reason}", **attempts) from None
        if response.status_code != 200:
            raise self._failure(response)
        return wire.read_reply(response.content)

    async def _exchange(self, request: wire.Request) -> httpx.Response:
        if request.problem is None:
            response = await self._http.get("health", timeout=httpx.Timeout(HEALTH_SECONDS, connect=10))
        else:
            route = "audit" if request.completion is None else "score"
            response = await self._http.post(route, content=request.model_dump_json())
        # Only the redirect that Modal gives a long request, and never to another host: the headers hold secrets.
        while response.status_code == 303 and (following := response.next_request):
            if (following.url.scheme, following.url.netloc) != (self._url.scheme, self._url.netloc):
                break
            await asyncio.sleep(0.1)
            response = await self._http.send(following)
        return response

    def _failure(self, response: httpx.Response) -> Exception:
        status, detail = response.status_code, ""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            body = response.json()
            detail = "No device is left in service." if "states" in body else str(body["detail"])[:500]
        message = f"The scorer at {self._url} answered {status} {response.reason_phrase}. {detail}".strip()
        if status == 401:
            return HostError(
                f"The scorer at {self._url} refused this client. Set {TOKEN_VARIABLE} to the service's token"
                f"{'' if detail else ', or, behind Modal, set ' + ' and '.join(_PROXY_HEADERS.values())}."
            )
        if status == 409:
            return wire.Mismatch(detail or message)
        if status in (413, 422):  # this request's fault, not the next one's
            return Transient(message, attempts=1)
        if status == 408 or (status >= 500 and not (status == 503 and detail)):  # a bare 503 is a proxy's
            return Transient(message)
        return HostError(message)
