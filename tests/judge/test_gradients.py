"""`gradients: true`, under which a call is forward and backward."""

import copy

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge.checker import Checker, with_flips_undone
from kernelbench_env.judge.compare import Distance, distance
from kernelbench_env.judge.reference import Reference
from kernelbench_env.languages import BUNDLED
from kernelbench_env.problem import Problem
from kernelbench_env.protocols import NATIVE
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.judge.test_any_problem import EXTENSION, problem_of

SCALED = problem_of(
    {
        "init": "self.scale = nn.Parameter(torch.ones(256))",
        "forward": "return x.relu() * self.scale",
        "inputs": "torch.randn(1024, 256)",
    }
)


def solution(to_input, to_scale="(gradient * ext.rectify(x)).sum(0)", name="scale", call="Fused.apply(x, self.{})"):
    return f"""{EXTENSION}
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return ext.scale_and_shift(ext.rectify(x), scale, torch.zeros(256))

    @staticmethod
    def backward(context, gradient):
        x, scale = context.saved_tensors
        return {to_input}, {to_scale}

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.{name} = nn.Parameter(torch.ones(256))

    def forward(self, x):
        return {call.format(name)}
"""


RIGHT = "ext.keep_where(ext.scale_and_shift(gradient, scale, torch.zeros(256)), x > 0)"


@pytest.fixture(scope="module")
async def backward_scorer(cache_dir):
    async with open_scorer(ScoringSettings(devices="cpu", gradients=True, cache_dir=cache_dir)) as entered:
        yield entered


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (solution(RIGHT), "Correct"),
        (solution(RIGHT, name="renamed"), "Correct"),
        (solution("ext.keep_where(gradient, x > 0)"), "The gradient of input 0 differs"),
        (solution(RIGHT, "(gradient * ext.rectify(x))[1:].sum(0)"), "The gradient of `scale` differs"),
        (solution(RIGHT, "None"), "The gradient of `scale` differs"),
        (solution("ext.keep_where(scale.expand(1024, -1).contiguous(), x > 0)"), "The gradient of input 0 differs"),
        (solution(RIGHT, call="ext.scale_and_shift(ext.rectify(x), self.{}, torch.zeros(256))"), "no backward pass"),
    ],
    ids=["right", "renamed", "dropped term", "dropped row", "none", "ignores upstream", "forward only"],
)
async def test_the_gradients_of_inputs_and_parameters_are_checked(backward_scorer, code, said):
    assert (await backward_scorer.audit(SCALED)).trainable
    assert said in (await backward_scorer.score(SCALED, code)).feedback


async def test_a_backward_pass_that_is_left_to_torch_is_not_paid(backward_scorer):
    by_torch = solution("torch.ops.aten.threshold_backward(gradient * scale, x, 0)", "(gradient * x.relu()).sum(0)")
    own, lazy = [await backward_scorer.score(SCALED, code) for code in (solution(RIGHT), by_torch)]
    assert lazy.own_work < 0.2 < own.own_work and "aten::threshold_backward" in str(lazy.left_to_torch), (own, lazy)


async def test_a_problem_without_gradients_is_left_out(backward_scorer):
    audit = await backward_scorer.audit(problem_of({"forward": "return x.argmax(1)"}))
    assert "None of its outputs has a gradient" in audit.reason


def test_a_gradient_may_take_either_side_of_a_kink(make_device):
    inputs = "torch.cat([torch.ones(1, 256) + 1e-9, torch.randn(127, 256)]), torch.ones(128, 256)"
    marks = "def marked(*tensors):\n    for each in tensors:\n        each.as_drawn = True\n    return tensors"
    problem = problem_of({"top": marks, "forward": "return (x - y).relu()", "inputs": f"*marked({inputs})"})
    reference = Reference(problem, make_device(), gradients=True)
    case, tolerance = reference.run(NATIVE), Distance(1e-4, 2e-3)
    flipped, faulty = case.expected[1].clone(), case.expected[1].clone()
    flipped[0, :9], faulty[5, :9] = case.inputs[-1][0][0, :9], 7
    assert not distance(flipped, case.expected[1]).within(tolerance)
    for actual, right in ((flipped, True), (faulty, False)):
        assert (
            distance(with_flips_undone(reference, case, 1, actual, tolerance), case.expected[1]).within(tolerance)
            is right
        )


def test_gradients_in_half_precision_may_be_more_exact_than_the_references(make_device):
    layers = "nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.ReLU()).bfloat16()"
    fields = {"init": f"self.layers = {layers}", "inputs": "torch.randn(128, 256).bfloat16()"}
    reference = Reference(problem_of(fields | {"forward": "return self.layers(x)"}), make_device(), gradients=True)
    case = reference.run(NATIVE)
    x, [upstream] = case.inputs
    output, gradients = copy.deepcopy(reference.model).float()(x.float().requires_grad_(), [upstream.float()])
    assert Checker(reference).mismatch([each.detach().bfloat16() for each in (output, *gradients)], case) is None


async def check_example(scorer, language):
    problem, code = ((BUNDLED[language].example / name).read_text() for name in ("problem.py", "backward.py"))
    problem = Problem(id="example", name="example", source=problem)
    verdict = await scorer.score(problem, code)
    assert verdict.status is Status.CORRECT and verdict.own_share > 0.5, verdict
    dropped = await scorer.score(problem, code.replace("2 * gap", "gap"))
    assert dropped.status is Status.WRONG and "The gradient of input 0" in dropped.feedback, dropped


async def test_the_prompts_example_is_right_and_wrong_without_a_term(backward_scorer):
    await check_example(backward_scorer, "cpp")


@pytest.mark.gpu
async def test_the_prompts_examples_on_a_gpu(cache_dir):
    async with open_scorer(ScoringSettings(devices="cuda:0", gradients=True, cache_dir=cache_dir)) as scorer:
        for language in ("triton", "cuda"):
            await check_example(scorer, language)
