"""The settings that change how a submission is judged."""

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.support.kernels import SQUARE, make_problem, square_solution

IDENTITY = "class ModelNew(Model):\n    def forward(self, x):\n        return x\n"


async def test_upstreams_protocol_pays_what_upstream_pays(scorer, cache_dir):
    relu = make_problem("return x.relu()")
    async with open_scorer(ScoringSettings(devices="cpu", protocol="kernelbench", cache_dir=cache_dir)) as lenient:
        identity, wrong = [await lenient.score(problem, IDENTITY) for problem in (relu, SQUARE)]
    assert (identity.status, identity.protocol) == (Status.CORRECT, "kernelbench")
    assert wrong.status is Status.WRONG
    assert (await scorer.score(relu, IDENTITY)).status is Status.WRONG


async def test_upstreams_tolerance_holds_for_its_five_calls_and_a_looser_one_after(cache_dir):
    def drifting(first_call, error):
        body = f"calls.append(0); return (x * x + 1) * (1 + {error} * (len(calls) >= {first_call}))"
        return f"calls = []\nclass ModelNew(Model):\n    def forward(self, x):\n        {body}\n"

    async with open_scorer(ScoringSettings(devices="cpu", protocol="kernelbench", cache_dir=cache_dir)) as lenient:
        verdicts = [await lenient.score(SQUARE, drifting(*each)) for each in ((5, 5e-4), (6, 5e-4), (6, 5e-3))]
    assert [verdict.status for verdict in verdicts] == [Status.WRONG, Status.CORRECT, Status.WRONG]


async def test_a_host_that_slows_down_after_the_problem_was_loaded_is_not_blamed_on_the_submission(scorer):
    init = "self.calls = __import__('itertools').count()"  # which the judge does not rewind
    sleep = "__import__('time').sleep(0.2 if next(self.calls) >= 12 else 0.02)"
    verdict = await scorer.score(make_problem(f"{sleep}; return x * x + 1", init=init), square_solution())
    assert verdict.reference_ms > 190


async def test_a_compiled_baseline_in_half_precision(cache_dir):
    # Compiling drops the sleep, so the reference's time says which baseline it is.
    slow = "torch.compiler.is_compiling() or __import__('time').sleep(0.2); return x * x + 1"
    settings = ScoringSettings(devices="cpu", baseline="fastest", precision="bf16", cache_dir=cache_dir)
    async with open_scorer(settings) as scorer:
        verdict = await scorer.score(make_problem(slow), square_solution("assert x.dtype == torch.bfloat16"))
        assert (await scorer.score(SQUARE, square_solution())).status is Status.CORRECT
        assert not scorer.metrics()["judge_restarts"]  # for anything that compiling left behind
    assert (verdict.status, verdict.baseline, verdict.precision) == (Status.CORRECT, "fastest", "bf16")
    assert verdict.reference_ms < 200


@pytest.mark.gpu
async def test_an_output_of_several_gigabytes_is_compared_whole(gpu_scorer):
    problem = make_problem("return x * x + 1", "torch.rand(3 << 29)")
    code = "class ModelNew(Model):\n    def forward(self, x):\n        y = x * x + 1; y[-1] = 0; return y\n"
    verdict = await gpu_scorer.score(problem, code)
    assert verdict.status is Status.WRONG
    assert f"[{(3 << 29) - 1}]" in verdict.feedback


async def test_new_values_count_in_a_later_trace_if_the_first_had_none(scorer):
    late = "self.calls += 1; y = x * x + 1; return y if self.calls > 2 else x.clone()"
    code = square_solution("calls.append(0)\nif len(calls) <= 2: return x.clone()") + "calls = []\n"
    verdict = await scorer.score(make_problem(late, init="self.calls = 0"), code)
    assert verdict.status is Status.CORRECT, verdict.feedback
