"""What `process` and `evaluate` share: a run with a live view, and its report however it ends."""

import logging
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from kernelbench_env.cli.live import live_view
from kernelbench_env.cli.serve import make_environment
from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.rollout.offline import Hooks
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.startup import open_run
from kernelbench_env.runs.report import write_report
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)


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
        try:
            if run:
                logger.info("The report is at %s", write_report(run.folder.path))
        except (KernelBenchEnvError, OSError) as error:  # it must not hide what ended the run
            logger.warning("No report was written: %s", error)
