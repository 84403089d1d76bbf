"""The service's routes."""

import asyncio
import base64
import contextlib
import hmac
import json
import logging
import re
import socket
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.scorers import Scorer, wire
from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, is_loopback
from kernelbench_env.verdict import Status, Verdict

QUEUE_PER_DEVICE = 256

T = TypeVar("T")


def create_app(
    scorer: Scorer,
    settings: ScoringSettings,
    *,
    token: str | None,
    max_queue: int | None = None,
    behind_proxy: bool = False,
    add_routes: Callable[[FastAPI], object] | None = None,
) -> FastAPI:
    """Serves a scorer that has been entered with `settings`.

    `behind_proxy` says that something in front authenticates callers. What `add_routes` adds needs the token too.
    """
    routes = Service(scorer, settings, max_queue or QUEUE_PER_DEVICE * scorer.device.count)
    app = FastAPI(title="kernelbench-env scorer", openapi_url=None)
    app.state.service = routes
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.post("/score")(routes.score)
    app.post("/audit")(routes.audit)
    # Behind a proxy, another container can take what this one cannot, and 502 asks the client to try again.
    app.add_exception_handler(KernelBenchEnvError, partial(_explain, 502 if behind_proxy else 503))
    if add_routes:
        add_routes(app)
    app.add_middleware(AccessGuard, token=token, behind_proxy=behind_proxy)  # the last added is the outermost
    return app


class Service:
    """The service's own routes, and the queue and counts that added ones share, as `app.state.service`."""

    def __init__(self, scorer: Scorer, settings: ScoringSettings, max_queue: int) -> None:
        self._scorer, self._settings, self._max_queue = scorer, settings, max_queue
        self._open = 0
        self.counts = Metrics(scorer)
        self.counts.open_requests.set_function(lambda: self._open)
        self.more_health: Callable[[bool], dict[str, object]] = lambda in_service: {}

    async def health(self) -> Response:
        reply = await wire.answer(self._scorer, self._settings, wire.Request())
        in_service = set(reply.states.values()) != {OUT_OF_SERVICE}
        fields = self.more_health(in_service) | json.loads(reply.model_dump_json())
        return JSONResponse(fields, 200 if in_service else 503)

    async def metrics(self) -> Response:
        return Response(self.counts.text(), media_type=CONTENT_TYPE_LATEST)

    async def score(self, http: Request) -> Response:
        return await self._work(http, with_completion=True)

    async def audit(self, http: Request) -> Response:
        return await self._work(http, with_completion=False)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """A place in the queue. Take it before the body is read, so that the queue bounds memory too."""
        if self._open >= self._max_queue:
            self.counts.turned_away.inc()
            raise HTTPException(429, f"{self._open} requests are already waiting.", {"Retry-After": "1"})
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def _work(self, http: Request, with_completion: bool) -> Response:
        try:
            with self.place():
                request = wire.read_request(await http.body())
                if request.problem is None or (request.completion is not None) != with_completion:
                    raise InputError(f"Expected `problem` and {'' if with_completion else 'no '}`completion`.")
                reply = await while_connected(http, wire.answer(self._scorer, self._settings, request))
        except ClientDisconnect:
            self.counts.abandoned.inc()
            return Response(status_code=499)
        if reply.verdict:
            self.counts.count(reply.verdict)
        return Response(reply.model_dump_json(), media_type="application/json")


async def while_connected(http: Request, answer: Awaitable[T]) -> T:
    """For a request whose body has been read. If the client leaves, cancels `answer` and raises ClientDisconnect."""
    work = asyncio.ensure_future(answer)
    left = asyncio.ensure_future(http.receive())  # after the body, the only message is the disconnection
    try:
        await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        left.cancel()
        await asyncio.wait([work, left])
    if work.cancelled():
        raise ClientDisconnect
    return work.result()


def _explain(host_status: int, _: Request, error: Exception) -> Response:
    status = 409 if isinstance(error, wire.Mismatch) else 422 if isinstance(error, InputError) else host_status
    return JSONResponse({"detail": str(error)}, status)


logger = logging.getLogger(__name__)

STOP_SECONDS = 10


def bind(host: str, port: int, token: str | None) -> socket.socket:
    """Separate from `serve`, so that a bad address is found before the scorer's slow start."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port: expected 0 to 65535, got {port}")
    if not token and not is_loopback(host):
        raise InputError(
            f"--host: the service runs the code that it is sent, so it listens on {host!r} only with a token. "
            f"Set {TOKEN_VARIABLE} to the same secret here and on the client."
        )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        listener.close()
        raise HostError(f"Cannot listen on {host} port {port}: {error}") from None
    return listener


async def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until cancelled. Open connections are then dropped, which stops their work and makes their clients retry."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise HostError(f"Cannot listen on {host} port {port}: {error}") from None
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws_max_size=MAX_REQUEST_BYTES,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=STOP_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        while not serving.done():
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([serving], timeout=0.1)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals stay with the command line, which also has a scorer to close."""
        yield


_PREFIX = "kernelbench"
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        self.open_requests = Gauge(f"{_PREFIX}_open_requests", "Requests queued or running.", registry=registry)
        self.turned_away = Counter(f"{_PREFIX}_turned_away", "Requests that found the queue full.", registry=registry)
        self.abandoned = Counter(f"{_PREFIX}_abandoned", "Requests whose client left.", registry=registry)
        self._verdicts = Counter(f"{_PREFIX}_verdicts", "Verdicts sent.", ["status"], registry=registry)
        self._stages = Histogram(
            f"{_PREFIX}_stage_seconds", "A verdict's time by stage.", ["stage"], buckets=_BUCKETS, registry=registry
        )
        for status in Status:
            self._verdicts.labels(status)

    def count(self, verdict: Verdict) -> None:
        self._verdicts.labels(verdict.status).inc()
        for stage, seconds in verdict.stage_seconds.items():
            self._stages.labels(stage).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value in self._scorer.metrics().items():
            yield GaugeMetricFamily(f"{_PREFIX}_scorer_{re.sub(r'[^a-zA-Z0-9]', '_', name)}", name, value)
        states = GaugeMetricFamily(f"{_PREFIX}_device_state", "1 for a device's state.", labels=["device", "state"])
        for device, state in self._scorer.device_states().items():
            states.add_metric([device, state], 1)
        yield states

    def text(self) -> bytes:
        return generate_latest(self._registry)


MAX_REQUEST_BYTES = 8 << 20

_TOO_LARGE = f"The request is over {MAX_REQUEST_BYTES >> 20} MiB."


class AccessGuard:
    """The checks that come before every route, including those that others add."""

    def __init__(self, app: ASGIApp, token: str | None, behind_proxy: bool) -> None:
        self._app, self._token, self._behind_proxy = app, token, behind_proxy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:  # a chunked body states no length
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_REQUEST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        if scope["type"] == "lifespan" or not (refusal := self._refusal(Headers(scope=scope))):
            await self._app(scope, counted, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if self._token:
            if not hmac.compare_digest(_offered_token(headers), self._token.encode()):
                detail = f"Send the service's {TOKEN_VARIABLE} as a bearer token."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        elif not self._behind_proxy and not _from_this_machine(headers):
            detail = f"Without {TOKEN_VARIABLE}, the service answers only as localhost, and not to web pages."
            return JSONResponse({"detail": detail}, 403)
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > MAX_REQUEST_BYTES:
            return JSONResponse({"detail": _TOO_LARGE}, 413)
        return None


def _offered_token(headers: Headers) -> bytes:
    """A client that cannot set a header can still put a password in the URL, which is sent as Basic."""
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(offered).partition(b":")[2]
    return offered.strip().encode() if scheme.lower() == "bearer" else b""


def _from_this_machine(headers: Headers) -> bool:
    """Any page in a local browser can reach loopback, but it cannot choose these two headers."""
    try:
        urls = (f"//{headers.get('host', '')}", headers.get("origin", "//localhost"))
        return all(is_loopback(urlsplit(url).hostname or "") for url in urls)
    except ValueError:
        return False
