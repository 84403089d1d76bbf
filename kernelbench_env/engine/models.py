"""Pretrained models for problems, which have no network to fetch them from.

They have a folder of their own: the user's Hugging Face cache may hold private models and data.
"""

from pathlib import Path

from kernelbench_env.config import ScoringSettings


def models_folder(settings: ScoringSettings) -> Path:
    return settings.cache_dir / "models"


def offline_variables(folder: Path) -> dict[str, str]:
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
