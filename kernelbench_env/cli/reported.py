"""What `process` and `evaluate` share: a run with a live view, and its report however it ends."""

import asyncio
import logging
import threading
from argparse import Namespace
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from kernelbench_env.cli.live import live_view
from kernelbench_env.cli.serve import make_environment
from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.rollout.offline import Hooks
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.startup import open_run
from kernelbench_env.runs.report import write_report
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)

# Whoever sends a signal will not wait for the minutes that a large run's report takes.
SECONDS_AFTER_SIGNAL = 3.0


@asynccontextmanager
async def reported_run(args: Namespace, config: Config) -> AsyncIterator[tuple[Run, Hooks]]:
    run = None
    try:
        async with AsyncExitStack() as stack:
            if args.environment:
                run, hooks = await stack.enter_async_context(
                    make_environment(args, config).without_trainer(args.command)
                )
            else:  # which saves the seconds that importing Atropos takes
                run, hooks = await stack.enter_async_context(open_run(config, args.command)), Hooks()
            run.fit_budget()
            run.monitor.start_wandb()
            async with live_view(run):
                yield run, hooks
    finally:
        if run:
            await _report(run.folder.path)


async def _report(run_dir: Path) -> None:
    written = Future[Path]()
    written.set_running_or_notify_cancel()

    def write() -> None:
        try:
            written.set_result(write_report(run_dir))
        except Exception as error:
            written.set_exception(error)

    threading.Thread(target=write, daemon=True).start()  # an executor's thread would be waited for at exit
    task = asyncio.current_task()
    try:
        async with asyncio.timeout(SECONDS_AFTER_SIGNAL if task and task.cancelling() else None):
            logger.info("The report is at %s", await asyncio.wrap_future(written))
    except TimeoutError:
        pass
    except (KernelBenchEnvError, OSError) as error:  # it must not hide what ended the run
        logger.warning("No report was written: %s", error)
    finally:
        if not written.done():
            logger.warning("The report was not waited for. `kernelbench-env report %s` writes it.", run_dir)
