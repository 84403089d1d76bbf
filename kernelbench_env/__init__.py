"""An RL environment that teaches language models to write fast GPU kernels.

Every worker process imports this package, so it imports neither torch nor atroposlib, and the Python API is loaded
only when one of its names is asked for.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_API = {
    "open_grader": "integrations.grader",
    "Grader": "integrations.grader",
    "Grade": "integrations.grader",
    "BlockingGrader": "integrations.grader",
    "Episode": "rollout.episode",
    "Turn": "rollout.episode",
    "ChatTokenizer": "inference.tokenizer",
    "next_conversation": "rollout.prompts",
    "problem_from_module": "problems.modules",
    "RewardContext": "rewards",
    "KernelLanguage": "languages",
    "LanguageEvents": "languages",
    "KernelBenchEnvError": "errors",
}
__all__ = list(_API)


def __getattr__(name: str) -> Any:
    if name not in _API:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_API[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_API})
