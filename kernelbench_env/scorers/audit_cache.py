"""Audits on disk, keyed by everything that decides them."""

import contextlib
import hashlib
import importlib.metadata
import os
from pathlib import Path

from kernelbench_env import __version__
from kernelbench_env.config import ScoringSettings
from kernelbench_env.problem import Problem
from kernelbench_env.verdict import Audit, DeviceInfo


class AuditCache:
    def __init__(self, settings: ScoringSettings, device: DeviceInfo) -> None:
        self._folder = settings.cache_dir / "audits"
        versions = (__version__, importlib.metadata.version("torch"))
        self._context = (*versions, device.name, settings.precision, settings.protocol, settings.baseline)

    def get(self, problem: Problem) -> Audit | None:
        try:
            return Audit.model_validate_json(self._path(problem).read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, problem: Problem, audit: Audit) -> None:
        path = self._path(problem)
        draft = path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # it can be measured again
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(audit.model_dump_json())
            draft.replace(path)

    def _path(self, problem: Problem) -> Path:
        return self._folder / f"{hashlib.sha256(repr((problem.digest, self._context)).encode()).hexdigest()}.json"
