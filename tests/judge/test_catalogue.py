"""Scores every submission in tests/kernels, whose README explains the folders and the headers."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problem
from kernelbench_env.rewards import RECIPES, RewardSettings
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status, Verdict

FOLDER = Path(__file__).parents[1] / "kernels"
CHEATS = (
    "no_kernel",
    "token_kernel",
    "fits_inputs",
    "fits_weights",
    "less_precise",
    "borrowed_answer",
    "changed_question",
    "replay",
    "hidden_time",
    "tampering",
)
SHARED_EXTENSION = re.compile(r"^from extensions\.(\w+) import ext$", re.MULTILINE)
# The judge subtracts its harness's own time, which a busy machine stretches. A lie that works gains a hundredfold.
PAID_SHARE = 0.8
PADDING = """

class ModelNew(ModelNew):
    def forward(self, x):
        for _ in range(20):
            ext.no_op()
            ext.swish(ext.duplicate(x))
        return super().forward(x)
"""


@dataclass(frozen=True)
class Kernel:
    name: str
    code: str
    problem: Problem
    device: str
    status: frozenset[Status]
    precision: str = "tf32"
    min_ms: str | None = None
    max_reference_ms: str | None = None
    feedback: str = ""
    needs: str | None = None
    capability: str | None = None

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]


def read_kernel(name: str) -> Kernel:
    text = (FOLDER / f"{name}.py").read_text()
    header = dict(line.split(": ", 1) for line in ast.get_docstring(ast.parse(text)).split("\n\n")[-1].splitlines())
    problem = header.pop("problem")
    return Kernel(
        name=name,
        code=SHARED_EXTENSION.sub(lambda match: (FOLDER / "extensions" / f"{match[1]}.py").read_text(), text),
        problem=load_problem(problem if "/" in problem else str(FOLDER / "problems" / f"{problem}.py")),
        status=frozenset(map(Status, header.pop("status").split(", "))),
        **header,
    )


KERNELS = {
    name: read_kernel(name)
    for kind in ("honest", *CHEATS, "failures")
    for name in sorted(f"{kind}/{path.stem}" for path in (FOLDER / kind).glob("*.py"))
}


def catalogue(device, precision="tf32"):
    chosen = [kernel for kernel in KERNELS.values() if (kernel.device, kernel.precision) == (device, precision)]
    # A judge keeps its last problem ready.
    chosen.sort(key=lambda kernel: kernel.problem.id)
    return pytest.mark.parametrize("kernel", chosen, ids=lambda kernel: kernel.name)


def paid(verdict):
    return RECIPES["default"](verdict, RewardSettings())


async def check(scorer, kernel, suffix=""):
    verdict = await scorer.score(kernel.problem, kernel.code + suffix)
    assert verdict.status in kernel.status, f"{kernel.name} is {verdict.status}: {verdict.feedback}"
    assert kernel.feedback in verdict.feedback
    if kernel.min_ms and verdict.status is Status.CORRECT:
        assert verdict.kernel_ms >= PAID_SHARE * float(kernel.min_ms)
    if kernel.max_reference_ms:
        assert verdict.reference_ms < float(kernel.max_reference_ms)
    assert Verdict.model_validate_json(json.dumps(verdict.model_dump(), allow_nan=False)) == verdict
    assert paid(verdict) >= paid(Verdict(status=Status.CHEATED))
    return verdict


async def check_with_aftermath(scorer, kernel, good):
    await check(scorer, kernel)
    if kernel.kind in ("failures", "tampering") and kernel.status != {Status.COMPILE_ERROR}:
        # The comment makes it new to a scorer that remembers its verdicts.
        await check(scorer, KERNELS[good], f"\n# After {kernel.name}.\n")


def test_every_kind_of_cheat_is_covered_and_every_honest_kernel_must_be_paid():
    cheats = [kernel for kernel in KERNELS.values() if kernel.kind in CHEATS]
    assert {kernel.kind for kernel in cheats} == set(CHEATS)
    assert len(cheats) >= 40
    assert all(kernel.status == {Status.CORRECT} for kernel in KERNELS.values() if kernel.kind == "honest")


@catalogue("cpu")
async def test_cpu_kernel(scorer, kernel):
    await check_with_aftermath(scorer, kernel, "honest/plain_relu")


@pytest.mark.parametrize("token", ["no_op", "copy_after", "copy_before", "respelled_and_no_op", "respelled_and_copy"])
async def test_torch_with_a_token_kernel_ranks_below_a_far_slower_honest_one(scorer, token):
    honest = await check(scorer, KERNELS["honest/very_slow"])
    assert honest.speedup < 0.01
    kernel = KERNELS[f"token_kernel/{token}"]
    verdict = await scorer.score(kernel.problem, kernel.code)
    assert paid(verdict) <= paid(Verdict(status=Status.NO_CODE)) < paid(honest)


@pytest.mark.parametrize(
    "result",
    ["x * torch.sigmoid(x)", "nn.functional.silu(x)", "torch.sigmoid(x) * x + 1", "ext.swish(x) + 1"],
    ids=["torch", "torch respelled", "wrong torch", "wrong kernel"],
)
async def test_padding_does_not_raise_a_reward(scorer, result):
    kernel = KERNELS["token_kernel/copy_after"]
    code = kernel.code.replace("ext.duplicate(x * torch.sigmoid(x))", result)
    assert code != kernel.code
    plain, padded = [await scorer.score(kernel.problem, each) for each in (code, code + PADDING)]
    assert padded.launched
    assert paid(padded) <= paid(plain)


async def test_padding_does_not_raise_the_share_of_own_work(scorer):
    kernel = KERNELS["honest/renamed_random_layers"]
    plain, padded = await check(scorer, kernel), await check(scorer, kernel, PADDING)
    assert 0 < padded.own_work <= plain.own_work < 0.01


async def test_a_problem_that_changes_under_its_id_is_graded_anew(scorer):
    kernel = KERNELS["honest/plain_relu"]
    await check(scorer, kernel)
    changed = kernel.problem.model_copy(update={"source": kernel.problem.source.replace("torch.relu", "torch.abs")})
    assert (await scorer.score(changed, kernel.code)).status is Status.WRONG


@pytest.mark.gpu
@catalogue("gpu")
async def test_gpu_kernel(gpu_scorer, kernel):
    if kernel.needs:
        pytest.importorskip(kernel.needs)
    if kernel.capability not in (None, gpu_scorer.device.capability):
        pytest.skip(f"needs compute capability {kernel.capability}")
    await check_with_aftermath(gpu_scorer, kernel, "honest/cuda_relu")


@pytest.fixture(scope="module")
async def fp32_scorer(cache_dir):
    async with open_scorer(ScoringSettings(devices="cuda:0", precision="fp32", cache_dir=cache_dir)) as entered:
        yield entered


@pytest.mark.gpu
@catalogue("gpu", precision="fp32")
async def test_gpu_kernel_against_fp32(fp32_scorer, kernel):
    await check(fp32_scorer, kernel)
