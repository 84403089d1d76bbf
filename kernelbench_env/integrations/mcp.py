"""The tools of an episode for a coding agent, over MCP: on standard input, or at the service's /mcp.

Over HTTP there are no sessions or streams. Each call is one POST, so the service's token, queue and limits cover it.
"""

import functools
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

import anyio
from pydantic import Field

from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.integrations.grader import Grader
from kernelbench_env.runs.tool_calls import CODE, TOOLS
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config
from kernelbench_env.system import extras
from kernelbench_env.verdict import Verdict

extras.require("mcp")
from mcp import server as sdk  # noqa: E402
from mcp.server.stdio import stdio_server  # noqa: E402
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager  # noqa: E402
from mcp.types import CallToolResult  # noqa: E402

logger = logging.getLogger(__name__)

PATH = "/mcp"
_PAGE = 100
_INSTRUCTIONS = "Builds, checks and times kernels that replace PyTorch modules. Start with read_problem."

ProblemId = Annotated[str, Field(description="An id from list_problems.")]


def grader_for(scorer: Scorer, config: Config) -> Grader:
    """Its prompts name no limit on calls or turns, since an agent has none. Nor is anything held out."""
    env = config.env.model_copy(update={"tools": False, "max_turns": 1, "eval_fraction": 0})
    grader = Grader(scorer, env, config.servers)
    logger.info("Offering %d problems over MCP.", len(grader.selection))
    return grader


def _server(opened: Callable[[], Awaitable[Grader]], count: Callable[[Verdict], None] = lambda _: None) -> Any:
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
        server.add_tool(_answering(tool), structured_output=False)
    for name, description in TOOLS.items():
        server.add_tool(_answering(scoring(name)), name=name, description=description, structured_output=False)
    return server._lowlevel_server if second else server._mcp_server


def _answering(tool: Callable[..., Awaitable[str]]) -> Callable[..., Awaitable[Any]]:
    """Our errors are for the agent to read. The SDK may hide those that it does not know."""

    @functools.wraps(tool)
    async def answer(**arguments: Any) -> Any:
        try:
            return await tool(**arguments)
        except KernelBenchEnvError as error:
            return CallToolResult.model_validate({"content": [{"type": "text", "text": str(error)}], "isError": True})

    return answer


class _Endpoint:
    """Each request has a manager of its own. A shared one would go on with the work of a client that has left."""

    def __init__(self, server: Any) -> None:
        self._server = server

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        manager = StreamableHTTPSessionManager(self._server, json_response=True, stateless=True)
        async with manager.run():
            await manager.handle_request(scope, receive, send)


def mount(app: Any, scorer: Scorer, config: Config) -> None:
    grader = grader_for(scorer, config)

    async def opened() -> Grader:
        return grader

    app.add_route(PATH, _Endpoint(_server(opened, app.state.service.counts.count)), methods=["POST"])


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
