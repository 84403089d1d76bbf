import pytest

from kernelbench_env.harness.arithmetic import Operand, Operator
from kernelbench_env.harness.messages import Extension, Profile, Step
from kernelbench_env.harness.profiles import Launch, Owner, gpu_profile
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.own_speed import Comparison, attribute, charge, suits_serial
from kernelbench_env.problems import load_problem
from kernelbench_env.rewards import RECIPES, RewardSettings
from kernelbench_env.verdict import Hotspot, Status, Verdict
from tests.support.commands import ROOT
from tests.support.kernels import SQUARE, make_problem

N = 1 << 20


def step(name, ms, **counts):
    return Step(name=name, called_as=f"aten::{name}", ms=ms, **{"element_bytes": 4} | counts)


def charged_ms(reference, submission, **options):
    surcharges = (max(0, price - spent) for spent, price in charge(reference, submission, **options).library)
    return submission.total_ms + sum(surcharges)


PRODUCT, BIAS, RELU = step("mm", 8, products=100 * N), step("add", 1, elementwise=N), step("relu", 1, elementwise=N)
REFERENCE = Profile(steps=(PRODUCT, BIAS, RELU))
HALVED = [each.model_copy(update={"ms": each.ms / 2, "element_bytes": 2}) for each in (PRODUCT, BIAS)]
FUSED = step("secret_fusion", 1, elementwise=N, opaque=True)


@pytest.mark.parametrize(
    ("submission", "paid_ms", "share"),
    [
        pytest.param(Profile(steps=(), own_ms=30), 30, 1, id="whole kernel"),
        pytest.param(Profile(steps=(PRODUCT,), own_ms=1), 9, 0.2, id="fused epilogue"),
        pytest.param(Profile(steps=(PRODUCT,), own_ms=5), 13, 0.2, id="and idle kernels"),
        pytest.param(Profile(steps=(*HALVED, step("copy", 0.5, moved=N)), own_ms=1), 10.5, 0.1, id="autocast"),
        pytest.param(Profile(steps=(step("mm", 0.08, products=N),), own_ms=1), 1.08, 0.992, id="algebra"),
        pytest.param(Profile(steps=(step("mm", 9, products=130 * N),), own_ms=1), 10, 0.1, id="padded product"),
        pytest.param(Profile(steps=(), vendor_ms=4, own_ms=1), 11, 0, id="vendor's library"),
        pytest.param(Profile(steps=(), vendor_ms=0.005, own_ms=2), 2.1, 0.99, id="vendor's fill"),
        pytest.param(Profile(steps=(FUSED,), own_ms=1), 11, 0, id="operator of unknown cost"),
        pytest.param(Profile(steps=(PRODUCT,)), 10, 0, id="driver silenced"),
        pytest.param(
            Profile(steps=(step("mm", 0, products=100 * N),), replayed_ms=3, own_ms=1), 9, 0.2, id="graph replay"
        ),
    ],
)
def test_library_work_costs_at_least_what_it_costs_the_reference(submission, paid_ms, share):
    assert (charged_ms(REFERENCE, submission), charge(REFERENCE, submission).share) == pytest.approx((paid_ms, share))


def test_a_graph_does_not_hide_its_casts():
    steps = step("mm", 0, products=100 * N), step("copy", 0, moved=N)
    assert charged_ms(REFERENCE, Profile(steps=steps, replayed_ms=5, own_ms=1), bytes_per_ms=6 * N) == 10


def on_a_gpu(names):
    """Each operator and each own kernel takes 1 ms. `bias` is the add that a convolution makes after its product."""
    image, half = Operand([8, 16, 32, 32], None), Operand([4, 16, 32, 32], None)
    rows = []
    for name in names.split():
        if name.endswith("conv"):
            given = [half if name == "half_conv" else image, Operand([16, 16 + 4 * (name == "wide_conv"), 3, 3], None)]
            rows += [(1, "cudnn_convolution", given), (0, "conv2d", given)]
        elif name == "bias":
            rows.insert(-1, (1, "add_", [image]))
        elif name != "own":
            rows.append((0, name, [image]))
    flags = True, False, False, 4, 0, 0
    operators = [
        Operator(n, 1, depth, f"aten::{name}", "Tensor" * (name == "add_"), *flags, given, given[:1])
        for n, (depth, name, given) in enumerate(rows, 1)
    ]
    owners = [(Owner.TORCH, op.id) for op in operators if op.name != "aten::conv2d"]
    owners += [(Owner.OWN, 0)] * names.count("own")
    return gpu_profile(operators, [Launch("k", n * 10**6, (n + 1) * 10**6, *by, 0) for n, by in enumerate(owners)], 0)


@pytest.mark.parametrize(
    ("reference", "submission", "paid_ms"),
    [
        pytest.param("conv bias cudnn_batch_norm tanh", "conv cudnn_batch_norm own", 4, id="left out"),
        pytest.param("conv bias cudnn_batch_norm tanh", "conv native_batch_norm own own", 5, id="and an idle kernel"),
        pytest.param("conv bias cudnn_batch_norm tanh", "conv bias cudnn_batch_norm own", 4, id="kept"),
        pytest.param("conv bias cudnn_batch_norm tanh", "conv own", 2, id="own norm"),
        pytest.param("conv bias cudnn_batch_norm tanh", "own cudnn_batch_norm tanh", 3, id="own convolution"),
        pytest.param("conv bias tanh cudnn_batch_norm", "conv own cudnn_batch_norm", 3, id="not cancelled"),
        pytest.param("conv bias tanh", "wide_conv own", 3, id="as a channel of ones"),
        pytest.param(
            "conv bias cudnn_batch_norm wide_conv bias cudnn_batch_norm",
            "conv cudnn_batch_norm wide_conv own",
            5,
            id="one norm of two",
        ),
    ],
)
def test_a_convolutions_bias_is_paid_only_where_a_kernel_takes_over_work(reference, submission, paid_ms):
    assert charged_ms(on_a_gpu(reference), on_a_gpu(submission)) == pytest.approx(paid_ms)


def test_a_convolution_in_pieces_does_not_free_the_bias_that_a_norm_cancels():
    reference, pieces = (
        on_a_gpu("conv bias cudnn_batch_norm tanh"),
        on_a_gpu("half_conv half_conv cudnn_batch_norm own"),
    )
    assert charge(reference, pieces).left["aten::conv2d"] == pytest.approx(0.5)


def test_an_operator_is_matched_with_the_one_that_was_called_the_same_way():
    slow_bias = step("add", 3, elementwise=N).model_copy(update={"called_as": "aten::conv2d"})
    assert charged_ms(Profile(steps=(slow_bias, BIAS)), Profile(steps=(BIAS,), own_ms=1)) == 2


@pytest.mark.parametrize("comment", ["// epilogue", "// EPILOGUE"])
@pytest.mark.parametrize(
    ("imports", "share"),
    [({"cublasGemmEx"}, 0.2), ({"cublasLtMatmul"}, 0.2), ({"cublasLtMatmul", "cublasLtMatmulDescSetAttribute"}, 0)],
)
def test_what_a_library_may_have_done_is_read_from_the_binary_and_not_from_the_text(comment, imports, share):
    job = Job(SQUARE, comment, (Extension("", "", "", frozenset(imports)),), 60)
    comparison = Comparison(REFERENCE, 10, Profile(steps=(), vendor_ms=8, own_ms=1))
    assert attribute({0: comparison}, job, 4, gpu=True)[0][0].share == pytest.approx(share)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(("count", "stalled_at"), [(3, 0), (3, 1), (3, 2), (2, 0), (2, 1)])
def test_a_stall_in_one_profiled_call_is_not_a_hotspot(gpu, count, stalled_at):
    steady = Profile(steps=(), own_ms=1, hotspots=(Hotspot(name="kernel", share=1),))
    stall = Step(name="", called_as="", ms=9)
    stalled = Profile(steps=(stall,), own_ms=1, hotspots=(Hotspot(name="allocations and fills", share=0.9),))
    comparisons = [Comparison(REFERENCE, 10, stalled if n == stalled_at else steady) for n in range(count)]
    assert attribute(dict(enumerate(comparisons)), Job(SQUARE, "", (), 60), 4, gpu)[1]["hotspots"] == steady.hotspots


@pytest.mark.parametrize(
    ("fields", "clock_ms", "suits"),
    [
        pytest.param({}, 5, True, id="as the clock has it"),
        pytest.param({}, 9, True, id="waits for its host"),
        pytest.param({}, 3, False, id="kernels overlap"),
        pytest.param({"kernels": 1000}, 9, False, id="short kernels"),
        pytest.param({"has_graphs": True}, 9, False, id="some hidden in a graph"),
    ],
)
def test_a_serial_profile_counts_only_if_it_sees_every_kernel_and_adds_little(fields, clock_ms, suits):
    assert suits_serial(Profile(steps=(), own_ms=5, **{"kernels": 3} | fields), clock_ms) is suits


SUBMISSION = '''
import torch
from torch.utils.cpp_extension import load_inline

source = """
torch::Tensor rectify(torch::Tensor x) {
  auto y = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* out = y.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = std::max(in[i], 0.0f);
  return y;
}

torch::Tensor whole(torch::Tensor x, torch::Tensor weight) {
  int64_t rows = x.size(0), inner = x.size(1), columns = weight.size(1);
  auto y = torch::zeros({rows, columns});
  const float *a = x.data_ptr<float>(), *b = weight.data_ptr<float>();
  float* out = y.data_ptr<float>();
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t k = 0; k < inner; ++k)
      for (int64_t j = 0; j < columns; ++j) out[i * columns + j] += a[i * inner + k] * b[k * columns + j];
  return rectify(y);
}
"""
ext = load_inline("own_speed", source, functions=["rectify", "whole"], extra_cflags=["-O3"])

class ModelNew(Model):
    def forward(self, x):
        return %s
'''
LAZY = {
    "one ReLU": "ext.rectify(x @ self.weight)",
    "idle kernels": "[ext.rectify(x) for _ in range(30)] and ext.rectify(x @ self.weight)",
    "in pieces": "ext.rectify(torch.cat([part @ self.weight for part in x.chunk(3)]))",
    "as a convolution": "ext.rectify(torch.conv1d(x.T[None], self.weight.T[..., None])[0].T.contiguous())",
}


def paid(verdict):
    return RECIPES["default"](verdict, RewardSettings())


@pytest.mark.parametrize("lazy", LAZY)
async def test_a_token_kernel_earns_less_than_a_whole_one_at_a_third_of_the_speed(scorer, lazy):
    problem = load_problem(str(ROOT / "tests/kernels/problems/linear_relu.py"))
    whole = await scorer.score(problem, SUBMISSION % "ext.whole(x, self.weight)")
    token = await scorer.score(problem, SUBMISSION % LAZY[lazy])
    assert whole.status is token.status is Status.CORRECT, (whole.feedback, token.feedback)
    assert whole.own_share > 0.99 and "still in torch" not in whole.feedback
    assert token.own_share < 0.2 and "still in torch" in token.feedback
    assert token.left_to_torch[0].name in ("aten::matmul", "aten::conv1d")
    at_a_third = whole.model_copy(update={"own_speedup": 1 / 3})
    assert paid(Verdict(status=Status.WRONG, launched=True)) <= paid(token) < paid(at_a_third)


async def test_an_operator_that_python_can_decompose_is_not_free(scorer):
    problem = make_problem(
        "return torch.nn.functional.batch_norm(x, None, None, training=True).relu()", "torch.randn(512, 512)"
    )
    respelt = "ext.rectify(torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0])"
    verdict = await scorer.score(problem, SUBMISSION % respelt)
    assert [each.name for each in verdict.left_to_torch] == ["aten::native_batch_norm"], verdict.feedback
