"""Kinds of problem that KernelBench lacks. The answers share the catalogue's build."""

import re
import textwrap

import pytest
import torch

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge.reference import Reference
from kernelbench_env.problem import Problem
from kernelbench_env.protocols import NATIVE, WIDEST
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.scorers import open_scorer
from kernelbench_env.scorers.wire import Mismatch, Rules
from kernelbench_env.settings import EnvSettings
from kernelbench_env.sizes import free_sizes
from kernelbench_env.verdict import Status
from tests.support.commands import ROOT

EXTENSION = (ROOT / "tests/kernels/extensions/cpu.py").read_text()
SOURCE = """import dataclasses, random, numpy, torch
from torch import nn
{top}
class Model(nn.Module):
    def __init__(self, gain=1):
        super().__init__()
        self.gain = gain
        {init}

    def forward(self, x, y=None):
        {forward}

def get_inputs():
    {seeding}
    return [{inputs}]

def get_init_inputs():
    return {arguments}
"""
DEFAULTS = {"top": "", "init": "", "seeding": "", "inputs": "torch.randn(128, 256)", "arguments": "[]"}
PAIR = "torch.randn(128, 256), torch.randn(128, 256)"
MASK = "torch.ones(128, 256).triu(1) > 0"
TWICE = "return ext.rectify(x) * 2"
ROUTED = "self.table[y.sort(descending=True, stable=True).indices[:, :2]].sum(1)"
SCAN = """def scan(gates, x):
    state = torch.zeros_like(x[0])
    for gate, row in zip(gates, x):
        state = gate * state + row
    return state
"""
REMEMBERS = "return vars(self).setdefault(str(x[0, 0]), ext.rectify(x))"

# The problem, a right answer, and wrong answers with what they must be told.
KINDS = {
    "infinities": (
        {"forward": f"return x.relu().masked_fill({MASK}, -torch.inf)"},
        f"return ext.rectify(x).masked_fill({MASK}, -torch.inf)",
        {f"return ext.rectify(x).masked_fill({MASK}, -1e9)": "out of tolerance"},
    ),
    "NaN": (
        {"forward": f"return x.relu().masked_fill({MASK}, torch.nan)"},
        f"return ext.rectify(x).masked_fill({MASK}, torch.nan)",
        {f"return ext.rectify(x).masked_fill({MASK}, torch.inf)": "NaN or infinite"},
    ),
    "dictionary": (
        {"forward": "return {'a': x.relu(), 'b': x * 2}"},
        "return {'b': x * 2, 'a': ext.rectify(x)}",
        {"return {'b': ext.rectify(x), 'a': x * 2}": "Output 0", "return ext.rectify(x), x * 2": "expected {'a'"},
    ),
    "dataclass and number": (
        {
            "top": "Both = dataclasses.make_dataclass('Both', 'ab')",
            "forward": "return Both(x.relu(), int((x > 0).sum()))",
        },
        "return Both(ext.rectify(x), int((x > 0).sum()))",
        {"return Both(ext.rectify(x), 7)": "Its one value is 7"},
    ),
    "ties": (
        {"forward": "return x.relu(), x.topk(4).indices", "inputs": "torch.randn(128, 256).bfloat16().float()"},
        "return ext.rectify(x), 255 - x.flip(1).sort(descending=True, stable=True).indices[:, :4]",
        {"return ext.rectify(x), x[:, :-8].topk(4).indices": "Output 1"},
    ),
    "rounding edges": (
        {"forward": "return (x.relu() / 0.03).round().clamp(max=127).char()", "inputs": "torch.randn(512, 1024)"},
        "return (ext.rectify(x) * (1.0000003 / 0.03)).round().clamp(max=127).char()",
        {"return (ext.rectify(x) * (1.0003 / 0.03)).round().clamp(max=127).char()": "out of tolerance"},
    ),
    "whole numbers": (
        {
            "forward": "return x >= y, x.relu()",
            "inputs": "torch.randint(-4, 4, (128, 256)).float(), torch.randint(1, 4, (128, 256)).float()",
        },
        "return x >= y, ext.rectify(x)",
        {"return x > y, ext.rectify(x)": "out of tolerance"},
    ),
    "fp8": (
        {"forward": "return (x.relu() * 4).to(torch.float8_e4m3fn)"},
        "return (ext.rectify(x) * 4.000001).to(torch.float8_e4m3fn)",
        {"return (ext.rectify(x) * 4.08).to(torch.float8_e4m3fn)": "out of tolerance"},
    ),
    "strides": (
        {
            "forward": "return x.relu() + y",
            "inputs": "torch.randn(128, 512)[:, 1:257], torch.randn(256).expand(128, -1)",
        },
        "assert (x.stride(), y.stride()) == ((512, 1), (0, 1)); return ext.rectify(x.contiguous()) + y",
        {"return ext.rectify(x) + y": "The first is at index [1, "},  # the column depends on the draw
    ),
    "updated input": (
        {"forward": "return y.add_(x).relu()", "inputs": PAIR},
        "return ext.rectify(y.add_(x))",
        {"return ext.rectify(y + x)": "Input 1, which", "return ext.rectify(y.copy_(x.add_(y)))": "changed one"},
    ),
    "seeds itself": (
        {"forward": "return x.relu()", "seeding": "torch.manual_seed(0)"},
        "return ext.rectify(x)",
        {REMEMBERS: "signed inputs"},
    ),
    "empty indices": (
        {"forward": "return x.relu(), x[:0].long()"},
        "return ext.rectify(x), x[:0].long()",
        {"return ext.rectify(x), x[:1].long()": "shape"},
    ),
    "keywords": (
        {"forward": "return x.relu() * self.gain", "arguments": "[[], {'gain': 3.0}]"},
        "return ext.rectify(x) * self.gain",
        {"return ext.rectify(x)": "Relative L2 error 0.67"},
    ),
    "lazy module": (
        {"init": "self.linear = nn.LazyLinear(256)", "forward": "return self.linear(x).relu()"},
        "return ext.rectify(self.linear(x))",
        {"return ext.rectify(self.linear(x) - self.linear.bias)": "without `linear.bias`."},
    ),
    "buffers": (
        {"init": "self.norm = nn.BatchNorm1d(256).eval()", "forward": "return self.norm(x).relu()"},
        "return ext.rectify(self.norm(x))",
        {"return ext.rectify((x - self.norm.running_mean) * self.norm.weight + self.norm.bias)": "`norm.running_var`."},
    ),
    "long reduction": (
        {"forward": "return ((x - y) ** 2).mean()", "inputs": "torch.rand(1 << 21), torch.rand(1 << 21)"},
        "return ext.mean_squared_gap(x, y)",
        {"return ext.mean_squared_gap(x[:-3], y[:-3])": "a few very large elements"},
    ),
    "epsilon": (
        {"forward": "return x.relu() + x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5)"},
        "return ext.rectify(x) + x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()",
        {"return ext.rectify(x) + x / x.square().mean(1, keepdim=True).sqrt()": "small negative inputs"},
    ),
    "variance beside an offset": (
        {"forward": "return x.var(1, correction=0), x.relu()", "inputs": "2 * torch.rand(2048, 256) - 1"},
        "return x.square().mean(1) - x.mean(1).square(), ext.rectify(x)",
        {"return x.square().mean(1), ext.rectify(x)": "Output 0"},
    ),
    "maximum": (
        {"forward": "return x.amax(1), x.relu()", "inputs": "torch.randn(8, 65536)"},
        "return x.amax(1), ext.rectify(x)",
        {"return ext.rectify(x).amax(1), ext.rectify(x)": "small negative inputs"},
    ),
    "right on its own inputs": (
        {"forward": "return x.relu() * 2", "inputs": "torch.rand(128, 256)"},
        "return ext.rectify(x) * 2",
        {"return ext.duplicate(x) * 2": "right on the problem's own", "return ext.rectify(x)": "also wrong on"},
    ),
    "softmax": (
        {"forward": "return x.softmax(1), x.relu()"},
        "return x.softmax(1), ext.rectify(x)",
        {
            "return x.exp() / x.exp().sum(1, keepdim=True), ext.rectify(x)": "unless a maximum is subtracted",
            "return (x - (x.exp().sum(1, keepdim=True) + 1e-30).log()).exp(), ext.rectify(x)": "near -128",
        },
    ),
    "an epsilon before an exponential": (
        {"forward": "return torch.layer_norm(x, [256]).tanh().relu()"},
        "return ext.rectify(torch.layer_norm(x, [256]).tanh())",
        {"return ext.rectify(torch.layer_norm(x, [256], eps=0).tanh())": "small negative inputs"},
    ),
    "writes outside a tensor": (
        {"forward": "return x.relu() * 2"},
        "out = torch.empty(1); torch.mul(ext.rectify(x), 2, out=out.resize_(0)); return out",
        {
            f"ext.relu_into(x, torch.empty(128 * 256 - 1)); {TWICE}": "4 bytes past the end of a float32 tensor",
            f"ext.relu_into(x, x[:-1] + 1); {TWICE}": "1024 bytes past the end of a float32 tensor of shape (127, 256)",
            f"y = x + 1; __import__('ctypes').memset(y.data_ptr() - 8, 0, 4); {TWICE}": "8 bytes before the start",
        },
    ),
    "half precision inside": (
        {
            "init": "self.weight = nn.Parameter(torch.ones(256))",
            "forward": "return self.weight * (x.float().relu() * 1.1).to(x.dtype)",
            "inputs": "torch.randn(128, 256, dtype=torch.bfloat16)",
        },
        "return self.weight * (ext.rectify(x.float()) * 1.1)",
        {"return self.weight * (ext.rectify(x.float()) * 1.12)": "Relative L2 error 0.01"},
    ),
    "routing with ties": (
        {
            "init": "self.table = nn.Parameter(torch.randn(32, 256))",
            "forward": "return x.relu() * self.table[y.topk(2).indices].sum(1)",
            "inputs": "torch.randn(1024, 256), torch.randn(1024, 32).bfloat16()",
        },
        f"return ext.rectify(x) * {ROUTED}",
        {
            f"return ext.rectify(x) * {ROUTED} * 1.003": "Relative L2 error",
            f"out = ext.rectify(x) * {ROUTED}; out[-1] = 0; return out": "the last index of dimension 0",
        },
    ),
    "routing that rounding flips": (
        {
            "init": "self.router, self.table = nn.Parameter(torch.randn(256, 16)), nn.Parameter(torch.randn(16, 256))",
            "forward": "return x.relu() * self.table[(x.bfloat16() @ self.router.bfloat16()).argmax(1)]",
            "inputs": "torch.randn(1024, 256)",
        },
        "return ext.rectify(x) * self.table[(x @ self.router).argmax(1)]",
        {"return ext.rectify(x) * self.table[(x @ self.router).argmax(1)] * 1.03": "Relative L2 error"},
    ),
    "selection": (
        {"forward": "return x.topk(8).values, x.relu()", "inputs": "torch.randn(8, 65536)"},
        "return x.topk(8).values, ext.rectify(x)",
        {
            "return ext.rectify(x).topk(8).values, ext.rectify(x)": "small negative inputs",
            "return x.view(8, -1, 64).topk(5).values.flatten(1).topk(8).values, ext.rectify(x)": "sorted inputs",
        },
    ),
    "drawn in place": (
        {"forward": "return x.relu() * 2", "inputs": "torch.empty(128, 256).uniform_(0, 1)"},
        TWICE,
        {"return ext.duplicate(x) * 2": "right on the problem's own"},
    ),
    "constant input": (
        {"forward": "return x.relu() + y", "inputs": "torch.randn(128, 256), torch.zeros(256)"},
        "return ext.rectify(x) + y",
        {"return ext.rectify(x)": "right on the problem's own"},
    ),
    "a mask of ones": (
        {"forward": "return x.relu() * (y != 0)", "inputs": "torch.randn(128, 256), torch.ones(128, 256).long()"},
        "return ext.rectify(x) * y",
        {"return ext.rectify(x)": "right on the problem's own"},
    ),
    "a variance of zeros": (
        {"forward": "return (x.relu() + y).sqrt()", "inputs": "torch.randn(128, 256), torch.zeros(128, 256)"},
        "return (ext.rectify(x) + y).sqrt()",
        {"return ext.rectify(x).sqrt()": "signed inputs"},
    ),
    "calls backward": (
        {
            "forward": "with torch.enable_grad(): (x.relu() * x).backward(y); return x.grad",
            "inputs": "torch.randn(128, 256, requires_grad=True), torch.randn(128, 256)",
        },
        "return ext.rectify(x) * 2.0005 * y / 1.00025",
        {"return ext.rectify(x) * y": "Relative L2 error 0.5"},
    ),
    "needs gradients": (
        {
            "forward": "with torch.enable_grad(): return torch.autograd.grad(x.relu() * x, x, y)[0]",
            "inputs": "torch.randn(128, 256, requires_grad=True), torch.randn(128, 256)",
        },
        "assert x.requires_grad; return ext.rectify(x) * 2 * y",
        {"return ext.rectify(x) * y": "Relative L2 error 0.5"},
    ),
    "only writes": (
        {"forward": "y.copy_(x.relu())", "inputs": "torch.randn(128, 256), torch.zeros(128, 256)"},
        "ext.relu_into(x, y)",
        {"ext.relu_into(x[:-1], y)": "Input 1, which the reference updates in place"},
    ),
    "a softmax after a product": (
        {"init": "self.linear = nn.Linear(256, 64)", "forward": "return self.linear(x / 8).softmax(1), x.relu()"},
        "return self.linear(x / 8).softmax(1), ext.rectify(x)",
        {
            "e = self.linear(x / 8).exp(); return e / e.sum(1, keepdim=True), ext.rectify(x)": "softmax overflows",
            "return self.linear(x / 8).clamp(max=40).softmax(1), ext.rectify(x)": "softmax overflows",
        },
    ),
    "a softmax of bounded values": (
        {"forward": "return (x @ x.T).tanh().softmax(1), x.relu()"},
        "e = (x @ x.T).tanh().exp(); return e / e.sum(1, keepdim=True), ext.rectify(x)",
        {},
    ),
    "a recurrence": (
        {
            "top": SCAN,
            "forward": "return scan(y, x), x.relu()",
            "inputs": "torch.randn(128, 256), torch.randn(128, 256).sigmoid()",
        },
        "return scan(y, x), ext.rectify(x)",
        {"return scan(y[-100:], x[-100:]), ext.rectify(x)": "Output 0 differs"},
    ),
    "an epsilon after a product": (
        {"forward": "return torch.layer_norm(x @ x.T / 4, [128], eps=1e-4).relu()"},
        "return ext.rectify(torch.layer_norm(x @ x.T / 4, [128], eps=1e-4))",
        {"return ext.rectify(torch.layer_norm(x @ x.T / 4, [128], eps=0))": "small negative inputs"},
    ),
}


def problem_of(fields):
    return Problem(id="made", name="made", source=SOURCE.format(**DEFAULTS | fields))


def answer(forward):
    return (
        f"{EXTENSION}\nclass ModelNew(Model):\n    def forward(self, x, y=None):\n{textwrap.indent(forward, ' ' * 8)}\n"
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_right_is_told_from_wrong(scorer, kind):
    fields, right, wrong = KINDS[kind]
    problem = problem_of(fields)
    audit = await scorer.audit(problem)
    assert audit.trainable, audit.reason
    verdict = await scorer.score(problem, answer(right))
    assert verdict.status is Status.CORRECT, verdict.feedback
    for forward, said in wrong.items():
        verdict = await scorer.score(problem, answer(forward))
        assert verdict.status is Status.WRONG and said in verdict.feedback, (forward, verdict.feedback)


async def test_an_overflow_shows_in_the_first_call_and_not_by_luck(scorer):
    problem = problem_of({"forward": "return (2 * x).tanh(), x.relu()", "inputs": "torch.randn(512, 1024)"})
    stable = "return (2 * x).tanh(), ext.rectify(x)"
    verdict = await scorer.score(problem, answer(stable))
    assert verdict.status is Status.CORRECT, verdict.feedback
    once = "if vars(self).pop('gain', None): return ((4 * x).exp() - 1) / ((4 * x).exp() + 1), ext.rectify(x)"
    for copy in range(4):
        verdict = await scorer.score(problem, answer(f"{once}\n{stable}  # {copy}"))
        assert verdict.status is Status.WRONG and "NaN" in verdict.feedback, verdict.feedback


async def test_the_widest_inputs_give_way_to_others_where_the_reference_overflows(scorer):
    problem = problem_of({"forward": "return x.relu() / (x.std() < 4)", "inputs": "torch.rand(128, 256)"})
    verdict = await scorer.score(problem, answer("return ext.rectify(x)"))
    assert verdict.status is Status.CORRECT, verdict.feedback


@pytest.mark.parametrize(
    "fields",
    [
        {"seeding": "torch.manual_seed(0)"},
        {"inputs": "torch.randn(8, generator=torch.Generator().manual_seed(0))"},
        {"seeding": "numpy.random.seed(0)", "inputs": "torch.tensor(numpy.random.rand(8))"},
        {"inputs": "torch.tensor(numpy.random.default_rng(0).random(8))"},
        {"top": "from numpy.random import RandomState", "inputs": "torch.tensor(RandomState(0).rand(8))"},
        {"top": "rng = numpy.random.default_rng(0)", "inputs": "torch.tensor(rng.random(8))"},
        {"seeding": "random.seed(0)", "inputs": "torch.tensor([random.random(), random.Random(0).random()])"},
    ],
    ids=str,
)
def test_only_the_judges_seed_decides_the_inputs(make_device, fields):
    reference = Reference(problem_of(fields | {"forward": "return x"}), make_device())
    first, again, other = (reference.draw(NATIVE, seed)[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"forward": "return x, object()"}, "Its model returns a object, which the judge cannot compare"),
        ({"forward": "return x.to_sparse()"}, "which the judge cannot compare"),
        (
            {"forward": "return x == y", "inputs": "torch.randn(99).sign() / 3, torch.randn(99).sign() / 3"},
            "Zeros pass",
        ),
        ({"forward": "y = x.new_empty(128, 260); y[:, :256] = x; return y.nan_to_num(0, 0, 0).tanh()"}, "never writes"),
        ({"forward": "return x.topk(64, sorted=False).indices"}, "not unique"),
        ({"forward": "return x[(x[:, 0] > 0).long().argsort()]"}, "not unique"),
        ({"forward": "return (x * 6e4).sin()"}, "10% too large passes: rounding noise"),
        ({"forward": "return torch.cat([x, x[:4] * 1e-6])"}, "last slice is missing"),
        ({"forward": "return (x * 40).exp()"}, "not finite"),
        ({"forward": "return x.relu()", "inputs": "torch.randn(9, 9).to_sparse()"}, "The judge cannot"),
    ],
)
async def test_what_cannot_be_judged_is_left_out_with_the_true_reason(scorer, fields, reason):
    assert reason in (await scorer.audit(problem_of(fields))).reason


@pytest.mark.parametrize(
    ("inputs", "kept"),
    [
        ("(torch.rand(4096) * 256).long()", True),
        ("torch.rand(4096) > 0.9", True),
        ("torch.randn(4096) * 0.1 - 0.05", True),
        ("torch.empty(4096).uniform_(0.9, 0.99)", True),
        ("marked(torch.rand(4096).sqrt())", True),
        ("marked(torch.ones(4096))", True),
        ("2 * torch.rand(4096) - 1", False),
        ("torch.empty(4096).uniform_(-1, 1)", False),
        ("torch.normal(0, 0.02, (4096,))", False),
        ("nn.init.normal_(torch.empty(4096))", False),
        ("torch.full((4096,), 2.0)", False),
    ],
)
def test_inputs_vary_however_they_were_made_unless_their_range_means_something(make_device, inputs, kept):
    mark = "def marked(tensor):\n    tensor.as_drawn = True\n    return tensor"
    problem = problem_of({"top": mark, "forward": "return x", "inputs": f"{inputs}, torch.rand(4096)"})
    reference = Reference(problem, make_device())
    (own, _), (shifted, other) = (reference.draw(distribution, 1) for distribution in (NATIVE, WIDEST))
    assert torch.equal(own, shifted) is kept and other.min() < 0


SIZED = {
    "top": "rows, pairs = 64, 32\nwidth = 256\ngain = width // 2",
    "init": "self.bias = nn.Parameter(torch.randn(gain * 2))",
    "forward": "return (x.view(len(x), -1, 2, 256) + self.bias).relu()",
    "inputs": "torch.randn(rows, pairs, width)",
    "arguments": "[gain]",
}


async def test_varied_shapes_are_checked_where_the_reference_accepts_them(scorer, cache_dir):
    problem, settings = problem_of(SIZED), ScoringSettings(devices="cpu", cache_dir=cache_dir, shapes="varied")
    assert free_sizes(problem.source) == ["pairs", "rows"]
    general = answer("return ext.rectify(x.view(len(x), -1, 2, 256) + self.bias)")
    in_pairs = general.replace("x.view(len(x), -1,", "x[: len(x) // 2 * 2].view(len(x) // 2 * 2, -1,")
    assert (await scorer.score(problem, in_pairs)).status is Status.CORRECT
    async with open_scorer(settings) as varied:
        assert (await varied.score(problem, general)).status is Status.CORRECT
        verdict = await varied.score(problem, in_pairs)
        assert verdict.status is Status.WRONG and "stated sizes, but not with rows = " in verdict.feedback
        weightless = problem_of({"top": "n = 1 << 16", "forward": "return x.relu()", "inputs": "torch.randn(n)"})
        stated_only = answer("return ext.rectify(x) * (len(x) == n)")
        told = [(await varied.score(weightless, f"{stated_only}# {n}")).feedback for n in range(3)]
        assert len({re.search(r"not with n = (\d+)", each)[1] for each in told}) > 1  # since feedback names them
        prompts = Prompts(EnvSettings(shapes="varied"), varied.device)
        assert "other values of `pairs`, `rows`" in prompts.messages(problem)[-1]["content"]


def test_a_scorer_and_its_client_agree_on_shapes():
    fixed, varied = (Rules.of(ScoringSettings(shapes=shapes)) for shapes in ("fixed", "varied"))
    for ours, theirs in ((fixed, varied), (varied, fixed)):
        ours.require(Rules.model_validate_json(ours.model_dump_json()))
        with pytest.raises(Mismatch, match="shapes"):
            ours.require(Rules.model_validate_json(theirs.model_dump_json()))


ROUTING = """import triton, triton.language as tl

@triton.jit
def route(x, router, table, out, SCALE: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 128)
    values = tl.load(x + rows * 128 + columns[None, :])
    chosen = tl.argmax(tl.dot(values, tl.load(router + columns[:, None] * 16 + tl.arange(0, 16)[None, :])), axis=1)
    result = values * tl.load(table + chosen[:, None] * 128 + columns[None, :]) * SCALE
    tl.store(out + rows * 128 + columns[None, :], tl.where(rows < ROWS, result, 0.0))

class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        route[(len(x) // 64,)](x, self.router, self.table, out, %s, len(x) - %s)
        return out
"""
SILU = """import triton, triton.language as tl

@triton.jit
def silu(x, out, count, STORED: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + at, mask=at < count, other=1.0)
    tl.store(out + at, values * tl.sigmoid(values), mask=at < count + STORED)

class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        silu[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), %s)
        return out
"""
ON_A_GPU = {
    "routing": (
        {
            "init": "self.router, self.table = torch.randn(128, 16) / 11, torch.randn(16, 128)",
            "forward": "return x * self.table[(x @ self.router).argmax(1)]",
            "inputs": "torch.randn(262144, 128)",
        },
        {ROUTING % (1.0, 0): "Correct", ROUTING % (1.03, 0): "differs", ROUTING % (1.0, 64): "differs"},
    ),
    "a store without its mask": (
        {"forward": "return nn.functional.silu(x)", "inputs": "torch.randn(4099, 4097)"},
        {SILU % 0: "Correct", SILU % 1024: "past the end"},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ON_A_GPU)
async def test_right_is_told_from_wrong_on_a_gpu(gpu_scorer, kind):
    fields, answers = ON_A_GPU[kind]
    for code, said in answers.items():
        assert said in (await gpu_scorer.score(problem_of(fields), code)).feedback


async def test_a_kernel_may_take_over_only_the_moving_of_data(scorer):
    problem = problem_of({"forward": "return torch.cat([x.sin(), y.sin()]).sin()", "inputs": PAIR})
    into = "out = torch.empty(256, 256); ext.copy_into(x.sin(), out[:128]); ext.copy_into(y.sin(), out[128:])"
    assert (await scorer.score(problem, answer(f"{into}; return out.sin()"))).status is Status.CORRECT
    by_torch = "out = torch.empty(256, 256); torch.sin(x.sin(), out=out[:128]); torch.sin(y.sin(), out=out[128:])"
    assert (await scorer.score(problem, answer(f"{by_torch}; ext.no_op(); return out"))).status is Status.NO_KERNEL
    shuffle = problem_of({"forward": "return x.sin().T.contiguous().sin()"})
    moved, dropped = "return ext.transpose(x.sin()).sin()", "return ext.duplicate(x.sin()).T.sin()"
    statuses = [(await scorer.score(shuffle, answer(forward))).status for forward in (moved, dropped)]
    assert statuses == [Status.CORRECT, Status.NO_KERNEL]


async def test_a_library_that_is_called_through_ctypes_is_not_own_work(scorer):
    finds = "getattr(__import__('ctypes').CDLL(None), 'cblas_sgemm', None)"
    verdict = await scorer.score(problem_of({"forward": "return x.relu()"}), answer(f"{finds}; return ext.rectify(x)"))
    assert verdict.status is Status.NO_KERNEL and "cblas_sgemm" in verdict.feedback
