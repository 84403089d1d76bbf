"""A problem leaves nothing behind for the next one."""

import uuid

import pytest

from kernelbench_env.verdict import Status
from tests.support.kernels import make_problem, square_solution

STATE = (
    "(torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark, "
    "torch.is_autocast_enabled('cpu'), torch.get_float32_matmul_precision(), str(torch.get_default_device()), "
    "torch.backends.mkldnn.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled(), "
    "torch.is_grad_enabled(), torch.get_num_threads(), torch.relu.__name__, torch.Tensor.neg.__name__, "
    "torch.nn.ReLU()(torch.tensor(-1.0)).item(), 'LEFT' in __import__('os').environ, "
    "__import__('threading').active_count())"
)
UNDONE = [
    "torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False; torch.backends.cudnn.benchmark = True",
    "torch.set_autocast_enabled('cpu', True); torch.set_grad_enabled(True); torch.set_num_threads(2)",
    "torch.relu = torch.abs; torch.Tensor.neg = torch.Tensor.abs; torch.nn.ReLU.forward = lambda self, x: x",
    "torch.set_default_device('meta'); __import__('os').environ['LEFT'] = '1'",
    "torch.set_float32_matmul_precision('medium'); torch.use_deterministic_algorithms(True)",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "torch.nn.modules.module.register_module_forward_hook(lambda *_: torch.ones(()))",
]
BUSY = "import threading; threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()"


def running(line):
    problem = make_problem("return x * x + 1")
    return problem.model_copy(update={"source": f"{problem.source}\n{line}\n# {uuid.uuid4()}\n"})


async def state_of(scorer):
    return (await scorer.audit(running(f"raise ValueError({STATE})"))).reason


@pytest.mark.parametrize("line", [*UNDONE, BUSY], ids=lambda line: line[:40])
async def test_the_next_problem_finds_the_judge_as_it_was(scorer, line):
    clean, before = await state_of(scorer), scorer.metrics()
    await scorer.audit(running(line))
    assert await state_of(scorer) == clean and "ValueError: (True" in clean
    assert scorer.metrics()["judge_restarts"] == before["judge_restarts"] + (line == BUSY)


async def test_replacing_a_judge_costs_the_next_submission_no_try(scorer):
    await scorer.audit(running(BUSY))
    retries = scorer.metrics()["retries"]
    assert (await scorer.score(running(""), square_solution())).status is Status.CORRECT
    assert scorer.metrics()["retries"] == retries
