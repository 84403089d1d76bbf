"""Small problems and submissions for tests of the scorer. They share the known-good kernel's build."""

import asyncio
import textwrap
import uuid
from unittest import mock

from kernelbench_env.languages import BUNDLED
from kernelbench_env.problem import Problem

SQUARE = Problem(id="canary", name="canary", source=BUNDLED["cpp"].canary()[0])


def make_problem(forward, inputs="torch.rand(64, 64)", init="pass", arguments="x"):
    source = f"""import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, {arguments}):
        {forward}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""
    return Problem(id="made", name="made", source=source)


def square_solution(before="pass"):
    """Correct for SQUARE unless `before`, run at the start of each call, gets in the way. New to any scorer."""
    lines = textwrap.indent(before, " " * 8)
    return (
        BUNDLED["cpp"].canary()[1].replace("        return ext", f"{lines}\n        return ext") + f"# {uuid.uuid4()}\n"
    )


MATMUL = make_problem("return x @ x", "torch.randn(2048, 2048)")
TUNED_MATMUL = """import torch, triton, triton.language as tl

@triton.autotune([triton.Config(dict(M=m, N=n, K=k)) for m, n, k in {tiles}], key=["side"])
@triton.jit
def product(x, y, side, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, side, K):
        inner = start + tl.arange(0, K)
        total += tl.dot(tl.load(x + rows * side + inner[None, :]), tl.load(x + inner[:, None] * side + columns))
    tl.store(y + rows * side + columns, total)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        product[lambda tile: (len(x) // tile["M"], len(x) // tile["N"])](x, y, len(x))
        return y
"""


async def together(scorer, problem, codes, cancel=None):
    """Their verdicts from a local scorer, which gets them as one batch. `cancel` is one to give up on meanwhile."""
    codes, pool, arrived, all_here = list(codes), scorer._pool, [], asyncio.Event()

    async def run(job):
        arrived.append(job)
        if len(arrived) >= len(codes):
            all_here.set()
            await asyncio.sleep(0)  # behind the others, which are all queued before a judge wakes
        await all_here.wait()
        return await type(pool).run(pool, job)

    with mock.patch.object(pool, "run", run):
        tasks = [asyncio.create_task(scorer.score(problem, code)) for code in codes]
        if cancel is not None:
            await all_here.wait()
            await asyncio.sleep(1)
            tasks[cancel].cancel()
        return await asyncio.gather(*tasks, return_exceptions=cancel is not None)
