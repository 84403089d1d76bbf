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


def sleeping_reference(slow_when):
    sleep = f"self.calls.append(0); __import__('time').sleep(0.2 if {slow_when} else 0.02)"
    return make_problem(f"{sleep}; return x * x + 1", init="self.calls = []")


async def test_a_host_that_slows_down_during_timing_is_not_blamed_on_the_submission(scorer):
    verdict = await scorer.score(sleeping_reference("len(self.calls) > 12"), square_solution())
    assert verdict.reference_ms > 190


async def test_a_reference_that_is_slow_only_beside_the_submission_counts_at_its_time_alone(scorer):
    beside = "any(p.info['name'] == 'slowing' for p in __import__('psutil').process_iter(['name']))"
    named = "import ctypes; ctypes.CDLL(None).prctl(15, b'slowing', 0, 0, 0)"
    assert (await scorer.score(sleeping_reference(beside), square_solution(named))).reference_ms < 190


# A spell that slows both models, and that happens to last as long as the first runner.
SPELL = """
import psutil
first = []

def get_inputs():
    alive = [p.pid for p in psutil.process_iter(["name"]) if p.info["name"] == "unlucky"]
    first[:] = first or alive
    return [torch.rand(64, 64), 0.1 if set(first) & set(alive) else 0.02]
"""


# One that lasts until the first profile. A second runner would be given a negative time to sleep, and fail.
SHORT_SPELL = """
import inspect, psutil
runners, profiled = set(), []

def get_inputs():
    runners.update(p.pid for p in psutil.process_iter(["name"]) if p.info["name"] == "unlucky")
    profiled.extend(0 for frame in inspect.stack(0) if frame.function == "compare_profiles")
    return [torch.rand(64, 64), -1 if len(runners) > 1 else 0.2 if runners and not profiled else 0.02]
"""


async def score_in_spell(scorer, spell):
    def sleeping(code):
        return code.replace(
            "forward(self, x):", "forward(self, x, seconds):\n        __import__('time').sleep(seconds)"
        )

    problem = SQUARE.model_copy(update={"source": sleeping(SQUARE.source) + spell})
    named = "import ctypes; ctypes.CDLL(None).prctl(15, b'unlucky', 0, 0, 0)"
    return await scorer.score(problem, sleeping(square_solution(named)))


async def test_a_slow_spell_on_the_host_that_ends_with_the_timing_does_not_cost_the_submission(scorer):
    assert (await score_in_spell(scorer, SPELL)).speedup > 0.5


async def test_after_a_slow_spell_that_has_passed_the_same_runner_is_timed_again(scorer):
    verdict = await score_in_spell(scorer, SHORT_SPELL)
    assert verdict.status is Status.CORRECT, verdict.feedback
    assert verdict.kernel_ms < 190


async def test_a_compiled_baseline_in_half_precision(cache_dir):
    # Compiling drops the sleep, so the reference's time says which baseline it is.
    slow = "torch.compiler.is_compiling() or __import__('time').sleep(0.2); return x * x + 1"
    settings = ScoringSettings(devices="cpu", baseline="fastest", precision="bf16", cache_dir=cache_dir)
    async with open_scorer(settings) as scorer:
        verdict = await scorer.score(make_problem(slow), square_solution("assert x.dtype == torch.bfloat16"))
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


# The judge runs this, and counts the pauses of its other runners. The submission is given the count with its input.
COUNTS_PAUSES = """
import sys
pauses = []
if sys.argv[0].endswith("judge_process.py"):
    spares = sys.modules["kernelbench_env.judge.spares"].Spares
    spares.pause = lambda self, pause=spares.pause: pauses.append(0) or pause(self)

class Model(torch.nn.Module):
    def forward(self, x, paused):
        return x * x + 1

def get_inputs():
    return [torch.rand(1 << 16), len(pauses)]
"""


@pytest.mark.parametrize("tunes", [False, True])
async def test_other_runners_pause_for_a_kernel_that_tunes_itself(cache_dir, tunes):
    first_call = f"""seen.append(paused)
if len(seen) == 1 and {tunes}:
    next(each for each in __import__("gc").get_objects() if type(each).__name__ == "Runner")._tuning()
assert len(seen) != 2 or seen[1] - seen[0] == {int(tunes)}, seen"""
    code = square_solution(first_call).replace("forward(self, x)", "forward(self, x, paused)") + "seen = []\n"
    async with open_scorer(ScoringSettings(devices="cpu", cache_dir=cache_dir)) as scorer:
        verdict = await scorer.score(SQUARE.model_copy(update={"source": SQUARE.source + COUNTS_PAUSES}), code)
    assert verdict.status is Status.CORRECT, verdict.feedback
