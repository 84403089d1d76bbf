import os
from pathlib import Path

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import open_scorer
from kernelbench_env.scorers.devices import visible_gpus

os.environ["WANDB_MODE"] = "disabled"


def pytest_collection_modifyitems(items):
    if not visible_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def cache_dir(request):
    """Kept between runs, since precompiled headers take minutes to make."""
    return Path(os.environ.get("KERNELBENCH_ENV_TEST_CACHE") or request.config.cache.mkdir("kernelbench-env"))


@pytest.fixture(scope="session")
async def scorer(cache_dir):
    async with open_scorer(ScoringSettings(devices="cpu", cache_dir=cache_dir)) as entered:
        yield entered


@pytest.fixture(scope="session")
async def gpu_scorer(cache_dir):
    async with open_scorer(ScoringSettings(devices="cuda:0", cache_dir=cache_dir)) as entered:
        yield entered
