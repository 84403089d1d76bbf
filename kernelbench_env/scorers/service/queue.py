"""The one queue of every route, those that others add included.

A request holds a place from before its body is read until it is answered, so the queue bounds memory as well as work.
WebSockets and `Queue.self_admitting` routes take theirs later, for the work that a message asks.
The queue only counts: admitted requests all run at once, which lets the scorer grade siblings together.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelbench_env.errors import HostError
from kernelbench_env.scorers.service.metrics import Metrics

T = TypeVar("T")

MAX_REQUEST_BYTES = 8 << 20
BODY_SECONDS = 30.0
# A socket is read ahead of its handler, to see its client leave, and is closed when more than this many wait.
MAX_UNREAD_MESSAGES = 16

_socket_closed: ContextVar[asyncio.Event | None] = ContextVar("socket_closed", default=None)


class QueueFull(HostError):
    pass


class Queue:
    def __init__(self, places: int, counts: Metrics) -> None:
        self._places, self._counts = places, counts
        self._taken = 0
        self.self_admitting: set[str] = set()
        """Paths that call `place` themselves, since their protocol has its own way to refuse."""
        counts.open_requests.set_function(lambda: self._taken)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        if self._taken >= self._places:
            self._counts.turned_away.inc()
            raise QueueFull(f"The queue is full: {self._taken} requests are open (--max-queue). Try again.")
        self._taken += 1
        try:
            yield
        except (ClientDisconnect, asyncio.CancelledError):
            self._counts.abandoned.inc()
            raise
        finally:
            self._taken -= 1

    async def admit(self, work: Callable[[], Awaitable[T]]) -> T:
        """For what a WebSocket's message asks. Over HTTP, the request has been admitted already."""
        if (closed := _socket_closed.get()) is None:
            return await work()
        with self.place():
            return await _unless(closed, work())


class Admission:
    """Middleware that queues every request but a GET, and stops its work when its client leaves.

    Routes get only sound JSON, which is also in `request.state.json`. Work that must outlive its request takes the
    place with it, by `request.state.place.pop_all()`.
    """

    def __init__(self, app: ASGIApp, queue: Queue) -> None:
        self._app, self._queue = app, queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._socket(scope, receive, send)
        elif scope["type"] != "http" or scope["method"] == "GET":
            await self._app(scope, receive, send)
        else:
            try:
                await self._request(scope, receive, send)
            except ClientDisconnect:
                pass
            except QueueFull as full:
                await JSONResponse({"detail": str(full)}, 429, {"Retry-After": "1"})(scope, receive, send)
            except HTTPException as refusal:
                response = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
                await response(scope, receive, send)

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answered, left = Request(scope, receive), asyncio.Event(), asyncio.Event()

        async def watch() -> None:
            await receive()  # after the body, the only message is that the exchange is over
            if not answered.is_set():
                left.set()

        async def replay() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            await asyncio.wait([watching])
            return {"type": "http.disconnect"}

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                answered.set()
            await send(message)

        with contextlib.ExitStack() as request.state.place:
            if scope["path"] not in self._queue.self_admitting:
                request.state.place.enter_context(self._queue.place())
            unread = [await _body(request)]
            request.state.json = _json(unread[0])
            with _beside(watch()) as watching:
                await _unless(left, self._app(scope, replay, reply))

    async def _socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Only admitted work is cancelled, so that the handler still ends its session in order."""
        closed, messages = asyncio.Event(), asyncio.Queue[Message]()

        async def read() -> None:
            while (message := await receive())["type"] != "websocket.disconnect":
                if messages.qsize() >= MAX_UNREAD_MESSAGES:
                    await reply({"type": "websocket.close", "code": 1008, "reason": "Too many messages are waiting."})
                    break
                messages.put_nowait(message)
            closed.set()
            messages.put_nowait({"type": "websocket.disconnect", "code": message.get("code", 1008)})

        async def reply(message: Message) -> None:
            if not closed.is_set():
                with contextlib.suppress(OSError):  # it has just left, as the handler's next message will say
                    await send(message)

        _socket_closed.set(closed)
        with _beside(read()):
            await self._app(scope, messages.get, reply)


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The request is over {MAX_REQUEST_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_REQUEST_BYTES:  # a chunked body states no length
                    raise too_large
    except TimeoutError:
        detail = f"The request's body did not arrive within {BODY_SECONDS:g} s."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    return bytes(body)


def _json(body: bytes) -> object:
    """Python's own parser, which routes use, crashes on some bodies, and passes values that no reply can quote."""
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False) if body else None
    except ValueError as error:
        raise HTTPException(422, f"The request is not valid JSON: {error}") from None


async def _unless(left: asyncio.Event, work: Awaitable[T]) -> T:
    """If the client leaves first, waits until the work has stopped, and raises ClientDisconnect."""
    with _beside(work) as working, _beside(left.wait()) as leaving:
        either: list[asyncio.Future[Any]] = [working, leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


@contextlib.contextmanager
def _beside(work: Awaitable[T]) -> Iterator[asyncio.Future[T]]:
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
