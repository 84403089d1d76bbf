"""The live view of a run: redrawn in place on a terminal, and a log line now and then elsewhere."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from kernelbench_env.cli.terminal import STATUS_STYLES, printable, stderr

if TYPE_CHECKING:
    from kernelbench_env.rollout.run import Run

logger = logging.getLogger(__name__)

_REDRAW_SECONDS = 0.5
_LOG_SECONDS = 30.0


@asynccontextmanager
async def live_view(run: "Run") -> AsyncIterator[None]:
    # Drawn from the event loop, since rich's own thread would read the run while it changes.
    live = Live(console=stderr, auto_refresh=False, redirect_stdout=False) if stderr.is_interactive else None

    def show() -> None:
        rows = _rows(run)
        if live:
            live.update(_panel(run, rows), refresh=True)
        else:
            logger.info("%s", " | ".join(f"{name}: {text.plain}" for name, text in rows.items()))

    async def keep_showing() -> None:
        while True:
            await asyncio.sleep(_REDRAW_SECONDS if live else _LOG_SECONDS)
            show()

    with live or nullcontext():
        task = asyncio.create_task(keep_showing())
        try:
            yield
        finally:
            task.cancel()
            show()


def _rows(run: "Run") -> dict[str, Text]:
    progress, metrics = run.progress, run.scorer.metrics()
    done = f"{progress.done}{'' if progress.total is None else f'/{progress.total}'} {progress.unit}"
    if seconds := progress.seconds_left():
        done += f", {timedelta(seconds=round(seconds))} left"

    policy = run.policy
    sampling = (
        f"{policy.model}, {policy.requests} requests in flight, {run.monitor.tokens.per_second():.0f} tokens a second"
    )
    pace = [f"{run.monitor.statuses.total()}", f"{60 * run.monitor.verdicts.per_second():.1f} a minute"]
    if "in_flight" in metrics:
        pace.append(f"{metrics['in_flight']:.0f} in flight")
    if "device_busy_share" in metrics:
        pace.append(f"devices busy {metrics['device_busy_share']:.0%}")

    statuses = [
        Text(f"{n} {status}", STATUS_STYLES.get(status, "")) for status, n in run.monitor.statuses.most_common()
    ]
    groups = run.monitor.total.group_metrics()
    share = groups.get("no_signal_share")
    rows = {
        "Progress": Text(done),
        "Sampling": Text(printable(sampling) if policy.model else ""),
        "Verdicts": Text(", ".join(pace)),
        "Statuses": Text(", ").join(statuses),
        "Groups": Text("" if share is None else f"{groups['kept']} kept, {share:.0%} without signal"),
        "Devices": Text(printable(", ".join(f"{name} {state}" for name, state in run.scorer.device_states().items()))),
    }
    return {name: text for name, text in rows.items() if text}


def _panel(run: "Run", rows: dict[str, Text]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    if run.progress.total:
        table.add_row("", ProgressBar(run.progress.total, run.progress.done, width=40))
    for name, text in rows.items():
        table.add_row(Text(name, "bold"), text)
    return table
