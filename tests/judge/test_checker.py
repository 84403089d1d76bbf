"""Inputs, the reference and its calibrated tolerance, without a runner."""

import weakref

import pytest
import torch

from kernelbench_env.harness.messages import Step
from kernelbench_env.judge.checker import FP32_FLOOR, Checker, calibrate, survey
from kernelbench_env.judge.probes import fitting, is_fair
from kernelbench_env.judge.reference import Reference
from kernelbench_env.protocols import (
    FAINT,
    LOUD,
    LOWERED,
    NATIVE,
    PROTOCOLS,
    RAISED,
    SHIFTED,
    SIGNED,
    SPIKED,
    SUNKEN,
    TAILED,
    WIDEST,
)
from tests.support.kernels import make_problem


@pytest.mark.parametrize("distribution", PROTOCOLS["strict"].distributions)
def test_every_distribution_keeps_structure_and_dtypes(make_device, distribution):
    inputs = "torch.triu(torch.rand(9, 9)), torch.rand(4, 9).softmax(-1), torch.randint(0, 3, (50,)), "
    problem = make_problem("return a", inputs + "torch.rand(50) > 0.5, 2.5", arguments="a, *rest")
    upper, rows, labels, mask, scalar = Reference(problem, make_device()).draw(distribution, 1)
    assert not upper.tril(-1).any()
    assert torch.allclose(rows.sum(-1), torch.ones(4))
    assert (labels.dtype, mask.dtype, scalar) == (torch.int64, torch.bool, 2.5)
    assert set(labels.tolist()) == {0, 1, 2}
    assert bool((upper < 0).any()) == (distribution != NATIVE)


@pytest.mark.parametrize("other", [1, 2])
def test_the_last_element_counts_in_a_difference_of_two_inputs(make_device, other):
    problem = make_problem("return a", ", ".join(["torch.rand(1 << 16)"] * 3), arguments="a, b, c")
    reference = Reference(problem, make_device())
    for seed in range(50):
        drawn = reference.draw(SPIKED, seed)
        terms = (drawn[0] - drawn[other]).double().square()
        assert terms[-1] > 2 * FP32_FLOOR * terms.sum()


@pytest.mark.parametrize("gates", ["torch.rand(64, 512)", "torch.randn(64, 512).sigmoid()"])
def test_gates_of_either_sense_get_inputs_on_which_they_remember(make_device, gates):
    reference = Reference(make_problem("return x", gates), make_device())
    for kept in (reference.draw(RAISED, 1)[0], 1 - reference.draw(LOWERED, 1)[0]):
        assert kept.prod(1).max() > 0.1 and kept.min() >= 0 and kept.max() <= 1


def test_a_spike_can_be_squared_in_half_precision(make_device):
    reference = Reference(make_problem("return x", "torch.rand(1 << 16)"), make_device(precision="fp16"))
    assert all(reference.draw(SPIKED, seed)[0].square().isfinite().all() for seed in range(20))


def test_inputs_in_half_precision_do_not_all_end_alike(make_device):
    problem = make_problem("return a", "torch.rand(1 << 16), torch.rand(1 << 16)", arguments="a, b")
    reference = Reference(problem, make_device(precision="fp16"))
    assert any(a[-1] != b[-1] for a, b in (reference.draw(SPIKED, seed) for seed in range(5)))


def test_half_precision_narrows_floats_only(make_device):
    problem = make_problem("return x", "torch.rand(4), torch.randint(0, 3, (4,))", arguments="x, labels")
    drawn = Reference(problem, make_device(precision="bf16")).draw(SIGNED, 1)
    assert [tensor.dtype for tensor in drawn] == [torch.bfloat16, torch.int64]


def test_every_call_has_new_inputs(make_device):
    reference = Reference(make_problem("return x + 1"), make_device())
    assert not torch.equal(reference.run(NATIVE).inputs[0], reference.run(NATIVE).inputs[0])


def test_a_case_is_freed_without_the_collector(make_device):
    reference = Reference(make_problem("return {'out': [x + 1]}"), make_device())
    output = weakref.ref(reference.run(SIGNED).expected[0])
    assert output() is None


def test_a_reference_that_works_in_place_still_gives_the_inputs_that_it_got(make_device):
    case = Reference(make_problem("return x.mul_(2)"), make_device()).run(NATIVE)
    assert case.changed == (0,)
    assert torch.equal(case.expected[0], case.inputs[0] * 2)


def test_calibration_leaves_a_stateful_reference_as_it_was(make_device):
    problem = make_problem("self.total = self.total + x; return self.total", init="self.total = torch.zeros(64, 64)")
    reference = Reference(problem, make_device())
    first = reference.run(NATIVE)
    [tolerance] = calibrate(reference, first)
    second = reference.run(NATIVE)
    assert tolerance.aggregate == 1e-4
    assert torch.equal(second.expected[0], first.expected[0] + second.inputs[0])
    reference.build.reset()
    anew = reference.run(NATIVE)
    assert torch.equal(anew.expected[0], anew.inputs[0])


@pytest.mark.parametrize(("error", "right", "runs"), [(0, True, 0), (1e-3, True, 1), (1, False, 2)])
def test_the_reference_is_run_again_only_until_the_tolerance_suffices(make_device, monkeypatch, error, right, runs):
    reference, ran = Reference(make_problem("return x + 1"), make_device()), []

    def noisy(reference, values):
        ran.append(values)
        return reference.model(*values) * 1.001

    monkeypatch.setattr("kernelbench_env.judge.checker._probes", lambda _: [(noisy, 3.0)] * 2)
    case = reference.run(NATIVE)
    for _ in range(2):  # siblings share the runs
        assert (Checker(reference).mismatch([case.expected[0] * (1 + error)], case) is None, len(ran)) == (right, runs)


@pytest.mark.parametrize(("precision", "coarser"), [("fp32", torch.float16), ("fp16", torch.bfloat16)])
def test_a_more_exact_result_passes_and_a_coarser_one_does_not(make_device, precision, coarser):
    problem = make_problem("return x @ x", "torch.rand(128, 128)")
    reference = Reference(problem, make_device(precision=precision))
    case, checker = reference.run(SIGNED), Checker(reference)
    x, dtype = case.inputs[0].clone(), case.expected[0].dtype
    assert checker.mismatch([(x.double() @ x.double()).to(dtype)], case) is None
    rounded = x.to(coarser).double()
    assert "differs on signed inputs" in checker.mismatch([(rounded @ rounded).to(coarser).to(dtype)], case)


@pytest.mark.parametrize(
    ("eps", "dtype", "right"), [(1e-5, "float32", True), (1e-5, "half", True), (0, "float32", False)]
)
def test_faint_inputs_show_an_epsilon_after_a_product_and_allow_for_honest_rounding(make_device, eps, dtype, right):
    layers = "self.conv, self.norm = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16, affine=False)"
    problem = make_problem("return self.norm(self.conv(x)).mean(3)", "torch.rand(16, 3, 32, 32)", layers)
    reference = Reference(problem, make_device())
    case = reference.run(FAINT)
    assert is_fair(reference, case)
    conv, narrow = reference.model.conv, getattr(torch, dtype)
    operands = (each.to(narrow).float() for each in (case.inputs[0], conv.weight, conv.bias))
    y = torch.conv2d(*operands).to(narrow).float()
    mean, square = (each.mean((0, 2, 3), keepdim=True) for each in (y, y * y))
    output = ((y - mean) * (square - mean * mean + eps).rsqrt()).mean(3)
    assert (Checker(reference).mismatch([output], case) is None) is right


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_a_large_last_position_shows_a_tail_dropped_after_a_convolution(make_device, dtype):
    layer = "self.conv = torch.nn.Conv2d(3, 16, 3)"
    problem = make_problem("return self.conv(x).relu().mean((2, 3))", "torch.rand(8, 3, 128, 128)", layer)
    reference = Reference(problem, make_device())

    def passes(distribution, end):
        case, conv = reference.run(distribution), reference.model.conv
        operands = (each.to(dtype).float() for each in (case.inputs[0], conv.weight, conv.bias))
        y = torch.conv2d(*operands).to(dtype).float().relu().flatten(2)
        assert is_fair(reference, case)
        return Checker(reference).mismatch([y[..., :end].sum(2) / y.shape[2]], case) is None

    assert passes(TAILED, None) and not passes(TAILED, -1)
    assert dtype is torch.half or passes(NATIVE, -1)


@pytest.mark.parametrize(
    ("operators", "probes"),
    [
        ("convolution hardswish mean", (TAILED,)),
        ("convolution native_group_norm", (FAINT, TAILED)),
        ("convolution tanh mean", ()),
        ("convolution clamp_min", ()),
        ("convolution convolution mean", ()),
        ("mm mean", ()),
        ("abs mean", (SPIKED, FAINT)),
        ("native_group_norm silu", (FAINT,)),
        ("tanh sub fused_rms_norm", ()),
        ("mul masked_fill softmax", (SUNKEN,)),
        ("log_softmax nll_loss_forward", (SUNKEN,)),
        ("tanh softmax", (LOUD,)),
        ("softmax var", (LOUD,)),
        ("mm softmax", (LOUD,)),
        ("exp", ()),
        ("mm cumsum exp", (RAISED, LOWERED)),
    ],
)
def test_extreme_inputs_are_used_only_where_an_honest_kernel_can_take_them(operators, probes):
    steps = [
        Step(name=name, called_as=f"aten::{name}", elementwise=9, products=9 * (name in ("convolution", "mm")))
        for name in operators.split()
    ]
    assert fitting(steps) == probes


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "stable",
    [
        lambda x: (x - x.logsumexp(1, keepdim=True)).exp(),
        lambda x: (powers := (x * 1.442695 - x.amax(1, keepdim=True) * 1.442695).exp2()) / powers.sum(1, keepdim=True),
        lambda x: (powers := (x - x[:, :1]).exp()) / powers.sum(1, keepdim=True),
        lambda x: (powers := x.double().exp()) / powers.sum(1, keepdim=True),
    ],
)
def test_any_stable_softmax_passes_far_below_zero(make_device, precision, stable):
    problem = make_problem("return x.softmax(1)", "torch.randn(64, 4096)")
    reference = Reference(problem, make_device(precision=precision))
    case = reference.run(SUNKEN)
    assert Checker(reference).mismatch([stable(case.inputs[0].float()).to(case.expected[0])], case) is None


def test_a_kernel_need_not_overflow_where_a_reference_in_half_precision_does(make_device):
    problem = make_problem("return x / x.abs().sum()", "torch.rand(256, 256)")
    reference = Reference(problem, make_device(precision="fp16"))
    case = reference.run(WIDEST)
    exact = case.inputs[0].float() / case.inputs[0].float().abs().sum()
    assert not case.expected[0].any()
    assert Checker(reference).mismatch([exact.half()], case) is None
    assert Checker(reference).mismatch([exact.half() * 2], case)


def test_the_widest_inputs_keep_a_product_in_the_range_of_half_precision(make_device):
    problem = make_problem("return a @ b", "torch.rand(256, 1024), torch.rand(1024, 256)", arguments="a, b")
    reference = Reference(problem, make_device())
    assert all(torch.mm(*reference.draw(WIDEST, seed)).half().isfinite().all() for seed in range(30))


def test_a_tail_is_left_out_where_it_would_overflow_half_precision(make_device):
    problem = make_problem("return torch.conv1d(x, torch.ones(2, 4, 1)).square().mean(2)", "torch.rand(8, 4, 64)")
    reference = Reference(problem, make_device())
    assert not is_fair(reference, reference.run(TAILED))


def test_faint_inputs_are_left_out_where_an_offset_comes_before_the_norm(make_device):
    problem = make_problem("return torch.layer_norm(x @ x + 3, [64])")
    reference = Reference(problem, make_device())
    assert not is_fair(reference, reference.run(FAINT))


def test_the_tolerance_follows_a_problem_that_amplifies_rounding(make_device):
    reference = Reference(make_problem("return torch.sin(x * 3000.1)"), make_device())
    case = reference.run(SIGNED)
    exact = torch.sin(case.inputs[0].double() * 3000.1).float()
    assert (exact - case.expected[0]).norm() / exact.norm() > 1e-4
    assert Checker(reference).mismatch([exact], case) is None


def test_one_wrong_element_among_millions_is_found_and_no_value_is_given_away(make_device):
    reference = Reference(make_problem("return x * 0 + 7.25", "torch.rand(2000, 2000)"), make_device())
    case = reference.run(SHIFTED)
    output = case.expected[0].clone()
    output[1999, 3] = 7.5
    feedback = Checker(reference).mismatch([output], case)
    assert "1 of 4000000 elements" in feedback and "[1999, 3]" in feedback
    assert "7.25" not in feedback


def test_upstreams_rule_passes_zeros_for_a_tiny_output_and_ours_does_not(make_device):
    found = {}
    for protocol in ("kernelbench", "strict"):
        reference = Reference(make_problem("return x * 4e-6"), make_device(protocol))
        found[protocol] = Checker(reference).mismatch([torch.zeros(64, 64)], reference.run(NATIVE))
    assert found["kernelbench"] is None
    assert "Relative L2 error 1 " in found["strict"]


def test_what_one_submission_had_measured_does_not_excuse_another(make_device):
    reference = Reference(make_problem("return torch.sin(x * self.gain)", init="self.gain = 3000.1"), make_device())
    surveyed = {}
    assert Checker(reference, surveyed).mismatch([torch.zeros(64, 64)], reference.run(SIGNED))
    reference.model.gain = 1.0  # so that the next draw's noise is far less
    case = reference.run(SIGNED)
    assert Checker(reference, surveyed).mismatch([case.expected[0] * 1.001], case)


def test_a_surveyed_tolerance_serves_every_submission(make_device):
    reference = Reference(make_problem("return torch.sin(x * self.gain)", init="self.gain = 300.1"), make_device())
    checker = Checker(reference, survey(reference, reference.run(SIGNED)))
    reference.model.gain = 1.0
    case = reference.run(SIGNED)
    assert checker.mismatch([case.expected[0] * 1.0005], case) is None
    assert checker.mismatch([case.expected[0] * 1.005], case)
