"""The folder of adapters, `adapter_step_N`. Each appears whole or not at all, and the newest has the optimiser too."""

import os
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from kernelbench_env.errors import InputError
from kernelbench_env.system.resources import read_json_lines, writing
from kernelbench_env.verdict import Record

OPTIMIZER = "optimizer.pt"
_RECORD = "step.json"
_ELSEWHERE = "Choose another --env.run_dir or --save-path."


class Step(Record):
    format: Literal[1] = 1
    step: int
    adapter: dict[str, Any]
    """The flags that a run cannot change."""
    figures: dict[str, float]


class Checkpoints:
    def __init__(self, options: Namespace) -> None:
        self._folder: Path = options.save_path
        self.final = self._folder / "final_adapter"
        self._adapter = {
            "model-name": options.model_name,
            "lora-r": options.lora_r,
            "lora-alpha": options.lora_alpha,
            "lora-target-modules": sorted(options.lora_target_modules),
        }

    def path(self, step: int) -> Path:
        return self._folder / f"adapter_step_{step}"

    def record(self, step: int) -> Step:
        return next(read_json_lines(self.path(step) / _RECORD, Step))

    def last_step(self) -> int:
        """The step to go on from. Raises InputError if training cannot."""
        names = (re.fullmatch(r"adapter_step_(\d+)", path.name) for path in self._folder.glob("*"))
        if not (step := max((int(name[1]) for name in names if name), default=0)):
            return 0
        if not (self.path(step) / OPTIMIZER).is_file():
            raise InputError(f"{self.path(step)} has no {OPTIMIZER}, so training cannot go on from it. {_ELSEWHERE}")
        for flag, before in self.record(step).adapter.items():
            if before != (now := self._adapter[flag]):
                raise InputError(f"{self.path(step)} was trained with {flag} {before}, not {now}. {_ELSEWHERE}")
        return step

    @contextmanager
    def saving(self, step: int, figures: dict[str, float]) -> Iterator[Path]:
        """A folder to write the adapter and the optimiser to."""
        with self._whole(self.path(step)) as draft:
            yield draft
            record = Step(step=step, adapter=self._adapter, figures=figures)
            (draft / _RECORD).write_text(record.model_dump_json() + "\n")
        (self.path(step - 1) / OPTIMIZER).unlink(missing_ok=True)

    def finish(self, step: int) -> None:
        with self._whole(self.final) as draft:
            shutil.copytree(self.path(step), draft, ignore=shutil.ignore_patterns(OPTIMIZER), dirs_exist_ok=True)
            shutil.rmtree(self.final, ignore_errors=True)  # of a shorter run that this one extends

    @contextmanager
    def _whole(self, folder: Path) -> Iterator[Path]:
        draft = self._folder / ".unfinished"
        with writing(folder):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
            for path in draft.iterdir():  # or a power cut could leave the name without the contents
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            draft.rename(folder)
