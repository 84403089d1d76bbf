"""The tools of an episode for a coding agent, over MCP: on standard input, or at the service's /mcp.

Over HTTP there are no streams, and nothing is kept between calls. Each is one POST, under the service's token and
limits. Only a tool's work takes a place in the queue, so a client can still connect and cancel when that is full.
"""

import contextlib
import functools
import logging
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Annotated, Any, Literal

import anyio
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.responses import JSONResponse, Response

from kernelbench_env.errors import InputError, KernelBenchEnvError
from kernelbench_env.integrations.grader import Grader
from kernelbench_env.rollout.control_tokens import as_text
from kernelbench_env.runs.tool_calls import CODE, TOOLS
from kernelbench_env.scorers import Scorer, wire
from kernelbench_env.settings import Config
from kernelbench_env.system import extras
from kernelbench_env.verdict import Verdict

extras.require("mcp")
from mcp import server as sdk  # noqa: E402
from mcp import types  # noqa: E402
from mcp.server.stdio import stdio_server  # noqa: E402
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager  # noqa: E402

logger = logging.getLogger(__name__)

PATH = "/mcp"
_PAGE = 100
_INSTRUCTIONS = "Builds, checks and times kernels that replace PyTorch modules. Start with read_problem."
_SESSION_HEADER = b"mcp-session-id"
# The SDK's second version renamed the union of all requests.
_ANY_REQUEST: Any = Annotated[getattr(types, "ClientRequestType", types.ClientRequest), Field(discriminator="method")]
_REQUESTS = TypeAdapter(_ANY_REQUEST)

_cancellation: ContextVar[anyio.CancelScope] = ContextVar("cancellation")

Place = Callable[[], contextlib.AbstractContextManager[None]]
ProblemId = Annotated[str, Field(description="An id from list_problems.")]


def grader_for(scorer: Scorer, config: Config) -> Grader:
    """Its prompts name no limit on calls or turns, since an agent has none. Nor is anything held out."""
    env = config.env.model_copy(update={"tools": False, "max_turns": 1, "eval_fraction": 0})
    grader = Grader(scorer, env, config.servers)
    logger.info("Offering %d problems over MCP.", len(grader.selection))
    return grader


def _server(
    opened: Callable[[], Awaitable[Grader]],
    count: Callable[[Verdict], None] = lambda _: None,
    place: Place = contextlib.nullcontext,
) -> Any:
    async def list_problems(search: str = "", offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """Gives the ids and names of the problems that hold `search`, a hundred at a time."""
        lines = (f"{problem.id} {problem.name}" for problem in (await opened()).selection.values())
        found = [line for line in lines if search.lower() in line.lower()]
        more = [f"... and {rest} more, from offset {offset + _PAGE}."] if (rest := len(found[offset + _PAGE :])) else []
        return "\n".join(found[offset : offset + _PAGE] + more) or "No problem matches."

    async def read_problem(problem: ProblemId) -> str:
        """Gives the task: the module to replace, the kernel language, the device, the rules and an example."""
        grader = await opened()
        return grader.messages(await grader.selected(problem))[-1]["content"]

    def scoring(name: str) -> Callable[..., Awaitable[str]]:
        async def tool(problem: ProblemId, code: Annotated[str, Field(description=CODE)]) -> str:
            grader = await opened()
            call = await grader.call_tool(await grader.selected(problem), name, code)
            if call.verdict:
                count(call.verdict)
            return call.result

        return tool

    # OpenEnv needs the SDK's first version, and verifiers its second, which renamed these two.
    second = hasattr(sdk, "MCPServer")
    server = getattr(sdk, "MCPServer" if second else "FastMCP")("kernelbench-env", instructions=_INSTRUCTIONS)
    for tool in (list_problems, read_problem):
        server.add_tool(_answering(tool, place), structured_output=False)
    for name, description in TOOLS.items():
        server.add_tool(_answering(scoring(name), place), name=name, description=description, structured_output=False)
    return server._lowlevel_server if second else server._mcp_server


def _answering(tool: Callable[..., Awaitable[str]], place: Place) -> Callable[..., Awaitable[Any]]:
    """Our errors are for the agent to read. The SDK may hide those that it does not know."""

    @functools.wraps(tool)
    async def answer(**arguments: Any) -> Any:
        try:
            with place():
                text, failed = await tool(**arguments), False
        except KernelBenchEnvError as error:
            text, failed = str(error), True
        content = [{"type": "text", "text": as_text(text, text)}]
        return types.CallToolResult.model_validate({"content": content, "isError": failed})

    return answer


class _Message(BaseModel, strict=True):
    """A request, or without an id a notification. No client has a response to send, since it is asked nothing."""

    jsonrpc: Literal["2.0"]
    method: str
    id: int | str | None = None
    params: dict[str, Any] | None = None


class _Endpoint:
    """Each request has a manager of its own. A shared one would go on with the work of a client that has left.

    No manager can then cancel another's request, so that is done here. A session id only tells clients' ids apart.
    """

    def __init__(self, server: Any) -> None:
        self._server = server
        self._running: dict[tuple[bytes, str], anyio.CancelScope] = {}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            message = _Message.model_validate(scope["state"]["json"])
        except ValidationError as invalid:
            raise wire.not_valid(invalid.errors()) from None
        session = dict(scope["headers"]).get(_SESSION_HEADER) or uuid.uuid4().hex.encode()

        async def reply(event: Any) -> None:
            if message.method == "initialize" and event["type"] == "http.response.start":
                event["headers"] = [*event["headers"], (_SESSION_HEADER, session)]
            await send(event)

        if message.id is None:
            key = session, str((message.params or {}).get("requestId"))
            if message.method == "notifications/cancelled" and key in self._running:
                self._running[key].cancel()
            await Response(status_code=202)(scope, receive, send)
        elif error := _fault(message):
            await JSONResponse({"jsonrpc": "2.0", "id": message.id, "error": error})(scope, receive, send)
        else:
            self._running[session, str(message.id)] = cancellation = anyio.CancelScope()
            _cancellation.set(cancellation)
            manager = StreamableHTTPSessionManager(self._server, json_response=True, stateless=True)
            try:
                async with manager.run():
                    await manager.handle_request(scope, receive, reply)
            finally:
                self._running.pop((session, str(message.id)), None)


def _fault(request: _Message) -> dict[str, object] | None:
    """The SDK's first version would log a page about it, and not name it to the client."""
    try:
        _REQUESTS.validate_python(request.model_dump())
    except ValidationError as invalid:
        if invalid.errors()[0]["type"] == "union_tag_invalid":
            return {"code": types.METHOD_NOT_FOUND, "message": "No such method."}
        return {"code": types.INVALID_PARAMS, "message": str(wire.not_valid(invalid.errors()))}
    return None


def mount(app: Any, scorer: Scorer, config: Config) -> None:
    grader, service = grader_for(scorer, config), app.state.service

    async def opened() -> Grader:
        return grader

    @contextlib.contextmanager
    def place() -> Iterator[None]:
        with _cancellation.get() as cancellation, service.queue.place():
            yield
        if cancellation.cancelled_caught:
            raise InputError("The call was cancelled.")

    service.queue.self_admitting.add(PATH)
    app.add_route(PATH, _Endpoint(_server(opened, service.counts.count, place)), methods=["POST"])


async def serve_stdio(opened: Callable[[], Awaitable[Grader]]) -> None:
    """Until standard input ends. Before its first await, it takes both streams from whatever else might use them."""
    reading, writing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)

    async def lines() -> AsyncIterator[str]:
        """The SDK's own reader would keep a signal waiting for the next line."""
        while line := await anyio.to_thread.run_sync(reading.readline, abandon_on_cancel=True):
            yield line.decode(errors="replace")

    server = _server(opened)
    async with stdio_server(lines(), anyio.wrap_file(writing)) as streams:  # type: ignore[arg-type]
        await server.run(*streams, server.create_initialization_options())
