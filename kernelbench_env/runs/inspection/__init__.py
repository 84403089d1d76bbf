"""Verifies a run folder and a trainer's checkpoint. Needs no GPU, and changes nothing."""

from pathlib import Path
from typing import Any

from kernelbench_env.errors import InputError
from kernelbench_env.runs.inspection.checkpoint import inspect_checkpoint
from kernelbench_env.runs.inspection.records import inspect_records

__all__ = ["inspect_run"]


def inspect_run(run_dir: Path, checkpoint: Path | None = None) -> dict[str, Any]:
    """What was found, as JSON values. `ok` says that the list under `damage` is empty."""
    if not any((run_dir / name).exists() for name in ("run.json", "settings.yaml", "samples.jsonl")):
        raise InputError(f"{run_dir} is not a run folder: it has no run.json.")
    if checkpoint and not checkpoint.exists():
        raise InputError(f"The checkpoint {checkpoint} does not exist.")
    damage: list[str] = []
    found = inspect_records(run_dir, damage)
    if checkpoint:
        found["checkpoint"] = inspect_checkpoint(checkpoint, damage)
    return {"format": 1, "ok": not damage, "damage": list(dict.fromkeys(damage)), **found}
