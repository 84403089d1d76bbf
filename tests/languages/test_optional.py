import importlib.util

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.machine import ForkServer
from kernelbench_env.errors import HostError
from kernelbench_env.languages import BUNDLED
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status

SLIPS = {"tilelang": "T.call_extern(dtype, 'missing', gap)", "cute": "gap.missing"}
MODULES = {"tilelang": "tilelang", "cute": "cutlass"}


@pytest.mark.parametrize("language", MODULES)
def test_a_missing_compiler_is_named_with_its_extra(language, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(HostError, match=rf"{MODULES[language]} is not installed.*\[{language}\]"):
        ForkServer(BUNDLED[language])


@pytest.mark.gpu
@pytest.mark.parametrize("language", MODULES)
async def test_the_worked_example_is_all_own_work(language, cache_dir):
    if not importlib.util.find_spec(MODULES[language]):
        pytest.skip(f"needs the {language} extra")
    source, solution = BUNDLED[language].canary()
    problem = Problem(id="example", name="example", source=source)
    broken = solution.replace("gap * gap", SLIPS[language])
    async with open_scorer(ScoringSettings(devices="cuda:0", language=language, cache_dir=cache_dir)) as scorer:
        good, failed = await scorer.score(problem, solution), await scorer.score(problem, broken)
    print(good.model_dump_json(), failed.feedback)
    assert (good.status, good.own_share) == (Status.CORRECT, 1), good.feedback
    assert failed.status is Status.COMPILE_ERROR, failed.feedback
