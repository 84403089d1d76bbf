"""Listening on a port."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, is_loopback
from kernelbench_env.scorers.service.guard import MAX_REQUEST_BYTES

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
