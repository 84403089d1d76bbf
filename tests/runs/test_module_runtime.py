"""Exported modules, around kernels in plain torch that say when they run. What a scorer would have found is given."""

import copy
import importlib.util
import sys

import pytest
import torch

from kernelbench_env.config import ScoringSettings
from kernelbench_env.harness.signature import signature
from kernelbench_env.problem import Problem
from kernelbench_env.runs.modules.checks import Fit, Usable
from kernelbench_env.runs.modules.file import module_text
from kernelbench_env.verdict import Verdict
from tests.support.fake_scorer import FakeScorer

PROBLEM = """import torch
from torch import nn
rows, width = 4, 8
class Model(nn.Module):
    def __init__(self, width, shift=1.0):
        super(Model, self).__init__()
        self.linear, self.shift = nn.Linear(width, width), shift
    def forward(self, x, scale=2, mask=None):
        return (self.linear(x) * scale + self.shift,)
def get_inputs():
    return [torch.randn(rows, width), 2]
def get_init_inputs():
    return [width]
def get_workloads():
    return [{"rows": 4}, {"rows": 6}, {"rows": 5, "width": 16}]
"""
# Its gradient is marked, its names clash with the problem's, and `calls` cannot be traced.
READS = """from __future__ import annotations
import inspect, os
Model = width = '''\\\\'''
calls = []
class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        calls.append(os.getpid())
        return x + 1
    @staticmethod
    def backward(ctx, upstream):
        calls.append("backward")
        return upstream
assert "upstream" in inspect.getsource(Shift.backward) and len(width) == 1
class ModelNew(nn.Module):
    def __init__(self, width, shift=1.0):
        super(ModelNew, self).__init__()
        self.linear = nn.Linear(width, width)
    def forward(self, x, scale):
        return (Shift.apply(self.linear(x) * scale),)
"""
CACHES = READS.replace("self.linear(x)", "vars(self).setdefault('f', __import__('copy').deepcopy(self.linear))(x)")


@pytest.fixture
def exported(tmp_path):
    """Gives the module, and a function that takes the kernel's calls since it was last asked."""

    def make(code=READS, gradients=False, training=(True, False)):
        shapes = [(4, 8), (6, 8), (5, 16)]
        problem = Problem(id="a\nraise SystemExit", name="a", source=PROBLEM)
        fit = Fit(problem, tuple(signature([torch.empty(shape), 2]) for shape in shapes), training, False)
        verdict = Verdict(status="correct", speedup=2, kernel_ms=1, reference_ms=2)
        kernel = Usable(fit, code, verdict, training, reads_weights=code == READS)
        text = module_text(kernel, verdict, FakeScorer.device, ScoringSettings(gradients=gradients))
        assert "kernelbench_env" not in text
        (tmp_path / "fast.py").write_text(text)
        spec = importlib.util.spec_from_file_location("fast", tmp_path / "fast.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

        def taken():
            calls = getattr(sys.modules.get(f"{module._NAME}_kernel"), "calls", [])
            found, calls[:] = ["backward" if each == "backward" else "forward" for each in calls], []
            return found

        return module, taken

    torch.manual_seed(0)
    torch.compiler.reset()
    return make


def pair(module, *arguments):
    original, fast = module.Model(*arguments), module.ModelNew(*arguments)
    fast.load_state_dict(original.state_dict())
    return original, fast


@torch.no_grad()
def test_only_what_was_checked_runs_the_kernel(exported):
    module, taken = exported(training=(True,))
    x = torch.randn(4, 8)
    for arguments, change, args, kwargs, expected in [
        ([8], None, [x], {}, True),
        ([8, 1.0], None, [], {"x": torch.randn(6, 8), "scale": 2, "mask": None}, True),
        ([16], None, [torch.randn(5, 16)], {}, True),
        ([8], None, [torch.randn(5, 8)], {}, False),
        ([8], None, [torch.randn(8, 4).t()], {}, False),
        ([8], None, [torch.randn(33)[1:].view(4, 8)], {}, False),
        ([8], None, [x, 3], {}, False),
        ([8], None, [x], {"mask": x}, False),
        ([8, 5.0], None, [x], {}, False),
        ([8], lambda m: m.double(), [x.double()], {}, False),
        ([8], lambda m: m.to("meta"), [x.to("meta")], {}, False),
        ([8], lambda m: m.eval(), [x], {}, False),
        ([8], lambda m: m.linear.register_forward_hook(lambda *a: -a[2]), [x], {}, False),
    ]:
        original, fast = pair(module, *arguments)
        for each in (original, fast) if change else ():
            change(each)
        torch.testing.assert_close(fast(*args, **kwargs), original(*args, **kwargs))
        assert bool(taken()) == fast.uses_kernel(*args, **kwargs) == expected
    with torch.autocast("cpu"):
        assert not module.ModelNew(8).uses_kernel(x)


@pytest.mark.parametrize("code", [READS, CACHES], ids=["reads", "caches"])
@torch.no_grad()
def test_the_kernel_follows_the_weights(exported, code):
    module, taken = exported(code)
    fast, x = module.ModelNew(8), torch.randn(4, 8)
    for change in [
        lambda: None,
        lambda: fast.linear.weight[3, 3].add_(1),
        lambda: fast.linear.weight.data.mul_(2),
        lambda: fast.load_state_dict(module.Model(8).state_dict()),
        lambda: fast.load_state_dict(module.Model(8).state_dict(), assign=True),
    ]:
        change()
        random_state = torch.get_rng_state()
        torch.testing.assert_close(fast(x), module.Model.forward(fast, x))
        assert taken() and torch.equal(torch.get_rng_state(), random_state)
    twin = copy.deepcopy(fast)
    twin.linear.bias.zero_()
    torch.testing.assert_close(twin(x), module.Model.forward(twin, x))
    assert list(fast.state_dict()) == ["linear.weight", "linear.bias"]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_no_gradient_goes_missing(exported, gradients, compiles):
    module, taken = exported(gradients=gradients)
    original, fast = pair(module, 8)
    call = torch.compile(fast, fullgraph=True, backend="aot_eager") if compiles else fast
    for rows in (4, 7, 6):  # a compiler takes the second size for a sign that it varies
        x, upstream = torch.randn(rows, 8, requires_grad=True), torch.randn(rows, 8)
        results = []
        for function, model in ((call, fast), (original, original)):
            [output] = function(x)
            results.append([output, torch.autograd.grad(output, [x, *model.parameters()], upstream)])
        torch.testing.assert_close(*results)
        assert set(taken()) == ({"forward", "backward"} if gradients and rows != 7 else set())
    with torch.no_grad():
        torch.testing.assert_close(call(x), original(x))
    assert taken() == ["forward"]
