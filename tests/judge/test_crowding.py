"""A time that other work has disturbed is never paid."""

import os
import subprocess
import sys
import uuid

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.harness.gauges import Ceilings
from kernelbench_env.harness.messages import Step
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from scripts.benchmark.repeat import busy_loops
from tests.judge.test_batch import triton_solution
from tests.support.kernels import SQUARE, make_problem, square_solution

# The judge runs this, and then sees other work in as many looks.
CROWDS = """
import sys
if sys.argv[0].endswith("judge_process.py") and not hasattr(sys, "looks"):
    from kernelbench_env.harness.gauges import Lookout
    Lookout.look = lambda self: 2.0 if next(sys.looks, 0) else 1.0
    sys.modules["kernelbench_env.judge.judge"].NEIGHBOUR_SECONDS = 0.5
    sys.problem = None
if getattr(sys, "problem", "{name}") != "{name}":
    sys.problem, sys.looks = "{name}", iter([1] * {count})
"""


@pytest.fixture(scope="module")
async def own_scorer(cache_dir):
    async with open_scorer(ScoringSettings(devices="cpu", cache_dir=cache_dir)) as entered:
        yield entered


def crowded(count):
    return SQUARE.model_copy(update={"source": SQUARE.source + CROWDS.format(name=uuid.uuid4(), count=count)})


async def test_a_disturbed_measurement_is_repeated_once(own_scorer):
    before = own_scorer.metrics()["regrades"]
    verdict = await own_scorer.score(crowded(9), square_solution())
    assert verdict.status is Status.CORRECT and max(verdict.evidence.looks) == 1
    assert own_scorer.metrics()["regrades"] == before + 1


async def test_beside_lasting_work_a_right_kernel_is_unscored_and_not_cached_while_a_wrong_one_is_wrong(own_scorer):
    problem, code, reused = crowded(10**6), square_solution(), own_scorer.metrics()["verdicts_reused"]
    assert [(await own_scorer.score(problem, code)).status for _ in range(2)] == [Status.UNSCORED] * 2
    assert own_scorer.metrics()["verdicts_reused"] == reused
    assert (await own_scorer.score(problem, square_solution("x = x + 1"))).status is Status.WRONG


async def test_waiting_for_the_core_is_nobodys_time(scorer):
    if not os.path.exists("/proc/self/schedstat"):
        pytest.skip("this kernel does not count waits")
    work = "import time; end = time.thread_time() + 0.02\nwhile time.thread_time() < end: pass"
    problem = make_problem(work.replace("\n", "\n        ") + "\n        return x * x + 1")
    with busy_loops(4):
        verdict = await scorer.score(problem, square_solution(work))
    # Both take 20 ms of CPU time by construction, and at least twice that on the wall.
    assert verdict.status is Status.UNSCORED or 19 < min(verdict.kernel_ms, verdict.reference_ms) < 35, verdict
    assert verdict.status is Status.UNSCORED or 0.6 < verdict.own_speedup < 1.6, verdict


@pytest.mark.parametrize(("operand_bytes", "input_bytes", "limit_ms"), [(4, 4, 8), (2, 4, 4), (1, 1, 2), (2, 1, 2)])
def test_the_limit_follows_the_dtype_of_the_work(operand_bytes, input_bytes, limit_ms):
    product = Step(name="mm", called_as="mm", products=400, calls=2, element_bytes=operand_bytes)
    assert Ceilings(1000, {4: 100, 2: 200, 1: 400}).limit_ms(10, [product], input_bytes) == limit_ms


async def test_the_limit_counts_buffers(scorer):
    limits = []
    for init in ("pass", "self.register_buffer('packed', torch.zeros(1 << 25, dtype=torch.uint8))"):
        limits.append((await scorer.score(make_problem("return x * x + 1", init=init), square_solution())).limit_ms)
    assert limits[1] > 50 * limits[0]


NEIGHBOUR = """import torch
x = torch.randn(4096, 4096, device="cuda")
print((x @ x)[0, 0].item(), flush=True)
while True: (x @ x @ x @ x)[0, 0].item()"""


@pytest.mark.gpu
async def test_on_a_gpu_beside_another_process_nothing_is_paid_until_it_has_ended(gpu_scorer):
    code = triton_solution("pass")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            assert (await gpu_scorer.score(SQUARE, code)).status is Status.UNSCORED
        finally:
            neighbour.kill()
    assert (await gpu_scorer.score(SQUARE, code)).status is Status.CORRECT
