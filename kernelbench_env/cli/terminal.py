"""What commands show. Results go to stdout, all else to stderr, and a model's text is never markup or control codes."""

import logging
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from kernelbench_env.runs.metrics import figure
from kernelbench_env.settings.loading import SECTIONS, Sections
from kernelbench_env.verdict import Status, Verdict

stderr = Console(stderr=True)

STATUS_STYLES = {Status.CORRECT: "green", Status.CHEATED: "bold red", Status.UNSCORED: "yellow"}
_PIPED_WIDTH = 160
_COMMON_SETTINGS = (
    *("openai.model_name", "openai.base_url", "env.problems", "env.language", "env.devices", "env.run_dir"),
    *("env.total_steps", "env.group_size", "env.max_token_length", "env.max_turns", "env.thinking_mode", "env.reward"),
)


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


class _Handler(logging.Handler):
    """Writes through the live view's console, so that lines appear above the view."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "bold red" if record.levelno >= logging.ERROR else "yellow" if record.levelno >= logging.WARNING else ""
        level = f"{record.levelname.lower()}: " if style else ""
        clock = logging.Formatter().formatTime(record, "%H:%M:%S ")
        stderr.print(Text.assemble((clock, "dim"), (level + printable(self.format(record)), style)), soft_wrap=True)


def start_logging() -> None:
    root = logging.getLogger()
    if not any(isinstance(handler, _Handler) for handler in root.handlers):
        root.addHandler(_Handler())
    logging.getLogger("kernelbench_env").setLevel(logging.INFO)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Appends the log to a file as well, with the error that ends the block."""
    with closing(logging.FileHandler(path, encoding="utf-8", errors="replace")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger().addHandler(handler)
        try:
            yield
        except Exception as error:
            handler.handle(logging.makeLogRecord({"msg": error, "levelname": "ERROR"}))
            raise
        finally:
            logging.getLogger().removeHandler(handler)


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=stderr, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


def show(table: Table) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(table)


def verdict_table(heading: str, rows: Iterable[tuple[str, Verdict, float | None]], feedback_chars: int) -> Table:
    """One row for each (label, verdict, reward)."""
    table = Table(
        Column(heading, overflow="fold"),
        Column("status", no_wrap=True),
        Column("speedup", justify="right", no_wrap=True),
        Column("own\nspeedup", justify="right", no_wrap=True),
        Column("reward", justify="right", no_wrap=True),
        Column("feedback", overflow="fold"),
    )
    for label, verdict, reward in rows:
        feedback = verdict.feedback
        if len(feedback) > feedback_chars:
            feedback = " ".join(feedback.split())[:feedback_chars] + "..."
        table.add_row(
            Text(printable(label)),
            Text(verdict.status, STATUS_STYLES.get(verdict.status, "")),
            *("" if speedup is None else f"{figure(speedup)}x" for speedup in (verdict.speedup, verdict.own_speedup)),
            "" if reward is None else f"{reward:.3f}",
            Text(printable(feedback)),
        )
    return table


def settings_help(sections: Sections, command: str) -> str:
    fields = {
        f"{section}.{name}": field
        for section, model in sections.items()
        for name, field in sorted(model.model_fields.items())
        if section != "train" or command == "train"
    }
    parts = {
        "settings that most runs need": list(_COMMON_SETTINGS),
        "this environment's own": [
            f"env.{n}" for n in sections["env"].model_fields if n not in SECTIONS["env"].model_fields
        ],
        "what train starts": [key for key in fields if key.startswith("train.")],
    }
    parts["other settings"] = [key for key in fields if not any(key in keys for keys in parts.values())]
    lines = []
    for heading, keys in parts.items():
        lines += ["", f"{heading}:"] if keys else []
        for key in keys:
            field = fields[key]
            lines.append(
                f"  --{key}"
                + ("" if field.default is None or field.default_factory else f" (default: {field.default})")
            )
            lines += textwrap.wrap(field.description or "", 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines[1:])
