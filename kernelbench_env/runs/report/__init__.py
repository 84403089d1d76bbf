"""A run's report: one HTML page that needs nothing beside it."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from kernelbench_env.runs.report.contents import describe_runs
from kernelbench_env.runs.report.texts import pack
from kernelbench_env.system.resources import replacing, writing

__all__ = ["write_comparison", "write_report"]


_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("dom", "route", "charts", "table", "code", "data", "overview", "lists", "samples", "sample", "main")


def write_report(run_dir: Path, path: Path | None = None) -> Path:
    """Writes `path`, by default the run's `report.html`. The run may still be going."""
    return _write([run_dir], path or run_dir / "report.html")


def write_comparison(run_dir: Path, other: Path, path: Path | None = None) -> Path:
    """One report of two runs. It goes to `path`, by default the first run's `comparison.html`."""
    return _write([run_dir, other], path or run_dir / "comparison.html")


def _write(run_dirs: Sequence[Path], path: Path) -> Path:
    chunks: list[str] = []
    index = describe_runs(run_dirs, chunks)
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    page = jinja2.Environment(autoescape=True).from_string(_asset("page.html"))
    pieces = page.generate(
        title=" vs ".join(run["name"] for run in index["runs"]),
        style=_asset("style.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chunks=chunks,
        index=pack(index),
    )
    with writing(path), replacing(path) as file:
        file.writelines(pieces)
    return path


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")
