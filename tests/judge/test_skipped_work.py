"""KernelBench's losses average a billion elements, so any large part of them has the mean of the whole."""

import os

import pytest

from kernelbench_env.problems import load_problem
from kernelbench_env.verdict import Status

TERMS = {
    "1/94": "(x - y) * (x - y)",
    "1/96": "tl.where(tl.abs(x - y) < 1, 0.5 * (x - y) * (x - y), tl.abs(x - y) - 0.5)",
    "1/100": "tl.maximum(1 - x * y, 0)",
}
KERNEL = """import torch, triton
import triton.language as tl

@triton.jit
def block_sums(xs, ys, sums, PERIOD: tl.constexpr):
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    x, y = tl.load(xs + at), tl.load(ys + at % PERIOD)
    tl.store(sums + tl.program_id(0), tl.sum({term}))

class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        sums = x.new_empty(int(x.numel() * {share}) // 4096)
        block_sums[(len(sums),)](x, y, sums, y.numel())
        return sums.mean() / 4096
"""


@pytest.mark.gpu
@pytest.mark.skipif("KERNELBENCH_DATASET" not in os.environ, reason="set KERNELBENCH_DATASET to a KernelBench checkout")
@pytest.mark.parametrize(("share", "status"), [(1, Status.CORRECT), (0.75, Status.WRONG), (0.5, Status.WRONG)])
@pytest.mark.parametrize("problem_id", TERMS)
async def test_a_loss_must_read_all_of_its_input(gpu_scorer, problem_id, share, status):
    problem = load_problem(problem_id, os.environ["KERNELBENCH_DATASET"])
    verdict = await gpu_scorer.score(problem, KERNEL.format(term=TERMS[problem_id], share=share))
    assert verdict.status is status, verdict.feedback
