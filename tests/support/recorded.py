"""Run folders written straight from records, for tests of what reads them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from kernelbench_env.rewards import RECIPES, RewardSettings
from kernelbench_env.runs.records import Sample, Stored
from kernelbench_env.verdict import Status, Verdict


def solution(mark: object = "") -> str:
    return (
        f"import torch\n\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x  # {mark}\n"
    )


def answer(mark: object = "") -> str:
    return f"<think>Thinking about {mark}.</think>\nHere it is.\n\n```python\n{solution(mark)}```\n"


def sample(result: float | str, verdict: dict[str, Any] | None = None, **fields: Any) -> Sample:
    """`result` is a speedup, or the status of a failure."""
    if isinstance(result, str):
        judged = Verdict(status=Status(result), **verdict or {})
    else:
        judged = Verdict(status=Status.CORRECT, speedup=result, kernel_ms=1, reference_ms=result, **verdict or {})
    recipe = RECIPES["default" if judged.own_speedup else "speedup"]
    defaults = {
        "rollout": "a",
        "episode": 0,
        "problem": "1/19",
        "problem_name": "ReLU",
        "level": 1,
        "messages": [{"role": "user", "content": "Write a kernel."}],
        "text": answer(result),
        "reward": None if result == "unscored" else recipe(judged, RewardSettings()),
    }
    return Sample(verdict=judged, **defaults | fields)


def write_run(
    folder: Path, samples: Iterable[Sample], settings: dict[str, Any] | None = None, **files: Iterable[Stored]
) -> Path:
    """Each keyword is another JSONL file, such as `outcomes`."""
    folder.mkdir(parents=True)
    device = {"name": "Test GPU", "language": "cuda"}
    run = {"format": 1, "time": 1.7e9, "command": "serve", "model": "test-model", "device": device}
    (folder / "run.json").write_text(json.dumps(run))
    (folder / "settings.yaml").write_text(yaml.safe_dump({"env": {"protocol": "strict", **(settings or {})}}))
    for name, records in {"samples": samples, **files}.items():
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(record.model_dump_json() + "\n" for record in records)
    return folder
