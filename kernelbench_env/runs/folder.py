"""The run folder. Records are appended a whole line at a time, so a killed run loses at most the line in hand."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from kernelbench_env import __version__
from kernelbench_env.errors import HostError
from kernelbench_env.runs.records import Evaluation, Outcome, Sample
from kernelbench_env.settings import Config
from kernelbench_env.verdict import DeviceInfo


class RunFolder:
    def __init__(self, config: Config, command: str) -> None:
        self._config = config
        self._command = command
        new_name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.path = config.env.run_dir or Path("runs", new_name)

    def begin(self, device: DeviceInfo, model: str, tokenizer: str) -> None:
        run = {
            "format": 1,
            "time": time.time(),
            "version": __version__,
            "command": self._command,
            "model": model,
            "tokenizer": tokenizer,
            "device": device.model_dump(mode="json"),
        }
        _replace(self.path / "run.json", json.dumps(run, indent=2) + "\n")
        _replace(self.path / "settings.yaml", yaml.safe_dump(self._config.without_secrets(), sort_keys=False))

    def add_sample(self, sample: Sample) -> None:
        _append(self.path / "samples.jsonl", sample.model_dump_json())

    def add_outcome(self, outcome: Outcome) -> None:
        _append(self.path / "outcomes.jsonl", outcome.model_dump_json())

    def add_group(self, outcome: Outcome, data: Mapping[str, Any]) -> None:
        """Under `serve` the tokens go to the trainer, and are kept only where the settings ask."""
        paths = {self.path / "groups.jsonl"} if self._command == "process" else set()
        if extra := self._config.env.data_path_to_save_groups:
            paths.add(extra)
        for path in {path.resolve() for path in paths}:
            header = outcome.model_dump(include={"format", "rollout", "turn", "problem"})
            _append(path, json.dumps({**header, **data}, separators=(",", ":")))

    def add_evaluation(self, evaluation: Evaluation) -> None:
        _append(self.path / "evaluations.jsonl", evaluation.model_dump_json())
        if folder := self._config.env.data_dir_to_save_evals:
            _replace(folder / "metrics.json", evaluation.model_dump_json(indent=2) + "\n")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise HostError(f"Cannot write {path}: {error.strerror}") from error


def _append(path: Path, line: str) -> None:
    with _writing(path), path.open("a+b") as file:
        torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write((b"\n" if torn else b"") + line.encode() + b"\n")


def _replace(path: Path, text: str) -> None:
    with _writing(path):
        draft = path.with_name(f".{path.name}.tmp")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
