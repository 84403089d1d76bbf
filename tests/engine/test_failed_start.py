import socket

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine import devices
from kernelbench_env.engine.judge_link import JudgeLink


@pytest.mark.parametrize(("module", "failure"), [("pydantic", "raise OSError"), ("torch", "raise SystemExit")])
async def test_a_judge_that_cannot_start_gives_the_cause(tmp_path, monkeypatch, module, failure):
    """The first is imported before the judge can send a message, and the second after."""
    (tmp_path / f"{module}.py").write_text(f"{failure}('the real cause')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    [assignment] = devices.assignments(ScoringSettings(devices="cpu", cache_dir=tmp_path / "cache"), []).values()
    with socket.socket(socket.AF_UNIX) as server:
        link = JudgeLink(assignment, server)
        try:
            fault = await link.begin(__file__)
        finally:
            link.close()
    assert "the real cause" in fault.message
