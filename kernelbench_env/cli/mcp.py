"""`mcp`: offer the tools to a coding agent, on standard input and output."""

import asyncio
from argparse import Namespace
from contextlib import suppress

from kernelbench_env import scorers
from kernelbench_env.settings import Config
from kernelbench_env.system.tasks import run_all


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.integrations.grader import Grader
    from kernelbench_env.integrations.mcp import grader_for, serve_stdio

    # A client gives a server only seconds to answer its greeting, so the scorer starts meanwhile.
    grader = asyncio.Future[Grader]()

    async def keep_open() -> None:
        async with scorers.open_scorer(config.env.scoring()) as scorer:
            grader.set_result(await asyncio.to_thread(grader_for, scorer, config))
            await asyncio.Event().wait()

    async def serve() -> None:
        await serve_stdio(lambda: asyncio.shield(grader))
        raise EOFError

    with suppress(EOFError):
        await run_all([serve(), keep_open()])
    return 0
