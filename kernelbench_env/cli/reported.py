"""What `process` and `evaluate` share: a run with a live view, and its report however it ends."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kernelbench_env.cli.live import live_view
from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.rollout.run import Run
from kernelbench_env.rollout.startup import open_run
from kernelbench_env.runs.report import write_report
from kernelbench_env.settings import Config

logger = logging.getLogger(__name__)


@asynccontextmanager
async def reported_run(config: Config, command: str) -> AsyncIterator[Run]:
    run = None
    try:
        async with open_run(config, command) as run:
            run.fit_budget()
            run.monitor.start_wandb()
            async with live_view(run):
                yield run
    finally:
        try:
            if run:
                logger.info("The report is at %s", write_report(run.folder.path))
        except (KernelBenchEnvError, OSError) as error:  # it must not hide what ended the run
            logger.warning("No report was written: %s", error)
