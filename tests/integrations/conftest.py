import os

import pytest

from kernelbench_env import scorers
from tests.support.fake_scorer import FakeScorer

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")


@pytest.fixture
def fake_scorer(monkeypatch):
    scorer = FakeScorer()
    monkeypatch.setattr(scorers, "open_scorer", lambda settings: scorer)
    return scorer
