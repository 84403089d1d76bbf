import uuid

import pytest

from kernelbench_env.compiler.builder import Builder


@pytest.fixture(scope="session")
async def builder(cache_dir):
    builder = Builder(cache_dir, capability=None, workers=2, cache_bytes=1 << 30)
    await builder.start(cuda=False)
    return builder


@pytest.fixture
def fresh():
    """A comment that keeps a source out of the cache, which outlives the test run."""
    return f"// {uuid.uuid4()}\n"
