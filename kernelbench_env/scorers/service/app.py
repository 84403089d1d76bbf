"""The service: its routes, and the server that listens for them."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import Callable, Iterator
from functools import partial

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.judge_pool import OUT_OF_SERVICE
from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.scorers import Scorer, wire
from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, is_loopback
from kernelbench_env.scorers.service.guard import AccessGuard
from kernelbench_env.scorers.service.metrics import Metrics
from kernelbench_env.scorers.service.queue import MAX_REQUEST_BYTES, Admission, Queue

logger = logging.getLogger(__name__)

QUEUE_PER_DEVICE = 256
STOP_SECONDS = 10
IDLE_SECONDS = 75  # longer than proxies keep a spare connection
_BACKLOG = 2048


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

    `behind_proxy` says that something in front authenticates callers. What `add_routes` adds shares the token and
    the queue.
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
    app.add_middleware(Admission, queue=routes.queue)
    app.add_middleware(AccessGuard, token=token, behind_proxy=behind_proxy)  # the last added is the outermost
    return app


class Service:
    """The service's own routes, and the queue and counts that added ones share, as `app.state.service`."""

    def __init__(self, scorer: Scorer, settings: ScoringSettings, max_queue: int) -> None:
        self._scorer, self._settings = scorer, settings
        self.counts = Metrics(scorer)
        self.queue = Queue(max_queue, self.counts)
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

    async def _work(self, http: Request, with_completion: bool) -> Response:
        request = wire.read_request(await http.body())
        if request.problem is None or (request.completion is not None) != with_completion:
            raise InputError(f"Expected `problem` and {'' if with_completion else 'no '}`completion`.")
        reply = await wire.answer(self._scorer, self._settings, request)
        if reply.verdict:
            self.counts.count(reply.verdict)
        return Response(reply.model_dump_json(), media_type="application/json")


def _explain(host_status: int, _: Request, error: Exception) -> Response:
    status = 409 if isinstance(error, wire.Mismatch) else 422 if isinstance(error, InputError) else host_status
    return JSONResponse({"detail": str(error)}, status)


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
        listener.listen(_BACKLOG)
    except OSError as error:
        raise HostError(f"Cannot listen on {host} port {port}: {error}") from None
    config = uvicorn.Config(
        app,
        http=_Connection,
        backlog=1,  # asyncio tries this many accepts at once, and logs each that finds no file descriptor
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws_max_size=MAX_REQUEST_BYTES,
        timeout_keep_alive=IDLE_SECONDS,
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


class _Connection(H11Protocol):
    """Closed unless each request's headers arrive in time. uvicorn limits only total silence after an answer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()  # it holds the last request, with its body
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._close_if_still_at, self.cycle)

    def _close_if_still_at(self, cycle: object) -> None:
        if self.cycle is cycle and self in self.connections:  # one that became a WebSocket has left them
            self.transport.abort()


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio gave the kernel its own figure

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals stay with the command line, which also has a scorer to close."""
        yield
