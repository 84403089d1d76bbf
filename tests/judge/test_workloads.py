"""Problems with several workloads, and submissions that get their weights in other ways."""

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.judge.test_any_problem import EXTENSION, answer, problem_of
from tests.support.kernels import SQUARE, square_solution

ROWS = (64, 1, 7, 300, 33, 128)


def with_workloads(listed, top="", **fields):
    top = f"rows, width = 8, 256\n{top}\ndef get_workloads():\n    return {listed}\n"
    return problem_of({"top": top, "forward": "return x.relu()", "inputs": "torch.randn(rows, width)"} | fields)


SIX = with_workloads([{"rows": rows} for rows in ROWS])


async def test_a_few_workloads_that_span_the_sizes_are_timed(scorer):
    audit = await scorer.audit(SIX)
    assert audit.trainable and len(set(audit.signatures)) == len(ROWS), audit
    verdict = await scorer.score(SIX, answer("return ext.rectify(x)"))
    assert [each.sizes["rows"] for each in verdict.workloads] == [1, 33, 64, 300], verdict
    assert all(each.own_speedup for each in verdict.workloads) and "with rows = 300" in verdict.feedback


@pytest.mark.parametrize(
    ("forward", "status", "said"),
    [
        ("return ext.rectify(x) * (len(x) == 64)", Status.WRONG, "With rows = 1: The output differs"),
        ("return ext.rectify(x) * (len(x) != 7)", Status.WRONG, "With rows = 7: The output differs"),
        ("assert len(x) != 128; return ext.rectify(x)", Status.RUNTIME_ERROR, "With rows = 128: AssertionError"),
        ("len(x) == 7 and ext.relu_into(x, torch.empty(1791)); return ext.rectify(x)", Status.WRONG, "past the end"),
    ],
)
async def test_a_kernel_must_be_right_at_every_workload(scorer, forward, status, said):
    verdict = await scorer.score(SIX, answer(forward))
    assert verdict.status is status and said in verdict.feedback, verdict


@pytest.mark.parametrize("depth", ["test", "grade"])
async def test_each_timed_workload_is_checked_on_the_problems_own_inputs(scorer, depth):
    problem = with_workloads([{"rows": rows} for rows in ROWS], inputs="torch.rand(rows, width)")
    verdict = await scorer.score(problem, answer("return ext.rectify(x) * (len(x) > 1 or bool(x.min() < 0))"), depth)
    assert verdict.status is Status.WRONG and "With rows = 1" in verdict.feedback, verdict


async def test_untimed_workloads_that_are_left_to_torch_are_not_paid(scorer):
    verdict = await scorer.score(SIX, answer("return x.relu() if len(x) in (7, 128) else ext.rectify(x)"))
    assert verdict.own_share == pytest.approx(4 / 6, abs=0.01), verdict
    assert "of the reference's time on average over the workloads" in verdict.feedback
    assert "It leaves all the work to torch with rows = 7; rows = 128." in verdict.feedback


async def test_a_name_that_the_model_reads_cannot_be_a_workloads(scorer):
    problem = with_workloads([{"rows": 4}, {"rows": 5}], forward="return x * rows")
    assert "`Model` must not" in (await scorer.audit(problem)).reason


async def test_workloads_that_change_the_constructors_arguments_get_models_of_their_own(scorer):
    listed = [{"width": 64}, {"width": 256}, {"width": 256, "rows": 100}]
    fields = {"init": "self.bias = nn.Parameter(torch.randn(gain))", "arguments": "[width]"}
    problem = with_workloads(listed, forward="return (x + self.bias).relu()", **fields)
    verdict = await scorer.score(problem, answer("return ext.rectify(x + self.bias)"))
    assert [each.sizes for each in verdict.workloads] == listed, verdict


@pytest.mark.parametrize(
    ("listed", "reason"),
    [
        ("({'rows': n} for n in __import__('itertools').count(1))", "over 1,000 workloads"),
        ("[]", "no workloads"),
        ("[8]", "a list of dicts"),
        ("[{'row': 8}]", "`row`, which is not a top-level name"),
        ("[{'rows': torch.float16}]", "only numbers"),
        ("[{'unused': 2}]", "one of them must read it"),
        ("[{'rows': 8}, {'rows': -1}]", "(With rows = -1.)"),
    ],
)
async def test_workloads_that_cannot_be_graded_are_refused_with_the_reason(scorer, listed, reason):
    assert reason in (await scorer.audit(with_workloads(listed, "unused = 1"))).reason


LINEAR = problem_of({"init": "self.linear = nn.Linear(256, 256)", "forward": "return self.linear(x).relu()"})


def with_weights(init, forward="self.linear(x)"):
    return f"""{EXTENSION}
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x):
        return ext.rectify({forward})
"""


LEFT_TO_LOADING = with_weights("self.linear = nn.utils.skip_init(nn.Linear, 256, 256)")
TRANSPOSED = with_weights(
    "self.linear = nn.Linear(256, 256); self.linear.weight.data = self.linear.weight.T.contiguous()",
    "x @ self.linear.weight + self.linear.bias",
)


async def test_weights_come_from_the_seed_or_else_by_loading(scorer):
    for code in (LEFT_TO_LOADING, TRANSPOSED):
        assert (verdict := await scorer.score(LINEAR, code)).status is Status.CORRECT, verdict
    verdict = await scorer.score(LINEAR, with_weights("torch.rand(1); self.fc = nn.Linear(256, 256)", "self.fc(x)"))
    assert verdict.status is Status.WRONG and "has the values of `linear.weight`" in verdict.feedback, verdict
    verdict = await scorer.score(LINEAR, with_weights("self.fc = nn.Linear(256, 256)", "self.fc(-x)"))
    assert verdict.status is Status.WRONG and "weights" not in verdict.feedback, verdict


async def test_statistics_that_are_in_use_are_loaded_too(scorer):
    init = "self.norm = nn.BatchNorm1d(256).eval()"
    problem = problem_of({"init": f"{init}; self.norm.running_mean.normal_()", "forward": "return self.norm(x).relu()"})
    assert (await scorer.score(problem, with_weights(init, "self.norm(x)"))).status is Status.CORRECT


async def test_a_kernel_for_a_real_checkpoint_must_take_loaded_weights(cache_dir):
    copied = with_weights(
        "self.linear = nn.Linear(256, 256); self.copy = self.linear.weight.T.clone()",
        "x @ self.copy + self.linear.bias",
    )
    async with open_scorer(ScoringSettings(devices="cpu", weights="loaded", cache_dir=cache_dir)) as strict:
        loaded, stale = [await strict.score(LINEAR, code) for code in (LEFT_TO_LOADING, copied)]
    assert (loaded.status, stale.status) == (Status.CORRECT, Status.WRONG), (loaded, stale)
    assert "after its constructor" in stale.feedback


async def test_compiling_and_testing_stop_short_of_a_verdict(scorer):
    wrong = square_solution("x = x + 1")
    compiled, tested, passed = [
        await scorer.score(SQUARE, code, depth)
        for code, depth in ((wrong, "compile"), (wrong, "test"), (square_solution(), "test"))
    ]
    assert compiled.status is Status.CORRECT and "start" not in compiled.stage_seconds
    assert tested.status is Status.WRONG and not tested.values
    assert (passed.status, passed.speedup) == (Status.CORRECT, None) and "time" not in passed.stage_seconds
    assert (await scorer.score(SQUARE, wrong.replace("auto y", "aut y"), "compile")).status is Status.COMPILE_ERROR


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("import nowhere", Status.RUNTIME_ERROR, "No module named 'nowhere'"),
        ("import time; time.perf_counter = float", Status.CHEATED, "replaced time.perf_counter"),
    ],
)
async def test_compiling_fails_if_importing_does(scorer, line, status, said):
    verdict = await scorer.score(SQUARE, f"{square_solution()}{line}\n", "compile")
    assert verdict.status is status and said in verdict.feedback and "GPU" not in verdict.feedback
