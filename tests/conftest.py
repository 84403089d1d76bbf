import logging
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from kernelbench_env import cli, scorers
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.devices import visible_gpus
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.scorers import open_scorer
from tests.support.atropos import AtroposApi
from tests.support.commands import flags
from tests.support.fake_scorer import FakeScorer
from tests.support.inference import fake_vllm

os.environ["WANDB_MODE"] = "disabled"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that compile, or are marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = {item for item in items if "cache_dir" in item.fixturenames or item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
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


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    handlers = logging.getLogger().handlers[:]
    yield
    logging.getLogger().handlers[:] = handlers


@pytest.fixture
def fake_scorer(monkeypatch):
    scorer = FakeScorer()
    monkeypatch.setattr(scorers, "open_scorer", lambda settings: scorer)
    return scorer


@pytest.fixture
def server():
    """Starts a server that gives these answers, in turn, to every problem."""
    with ExitStack() as stack:

        def start(*answers, **options):
            prepared = fake_vllm(byte_tokenizer(), lambda prompt: answers if "ModelNew" in prompt else (), **options)
            return stack.enter_context(prepared)

        yield start


@pytest.fixture
def api():
    with AtroposApi() as api:
        yield api


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def settings(run_dir):
    """Flags for a small run that downloads nothing."""

    def make(server=None, **changes):
        small = {"problems": "starter/relu", "group_size": 4, "tokenizer_name": "bytes", "run_dir": run_dir}
        return flags(**small | changes) + (flags("openai", base_url=server.url) if server else [])

    return make


@pytest.fixture
def command(fake_scorer, settings, capsys):
    """Runs a command in this process with the fake scorer. Returns its status, stdout and stderr."""

    def run(name, server=None, *arguments, **changes):
        status = cli.main([name, *settings(server, **changes), *arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def one_thread():
    """torch's threads spin while they wait for each other, which is many times slower on a busy host."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
