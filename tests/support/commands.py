"""Driving the command line, and reading what it leaves."""

import json
from pathlib import Path
from typing import Any

from kernelbench_env import cli

ROOT = Path(__file__).parents[2]


def flags(section: str = "env", **settings: Any) -> list[str]:
    return [part for key, value in settings.items() for part in (f"--{section}.{key}", str(value))]


def records(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def resume(command: str, *arguments: str) -> int:
    """Goes on with the run in the folder that is named after its command."""
    return cli.main([command, "--config", f"{command}/settings.yaml", *arguments])
