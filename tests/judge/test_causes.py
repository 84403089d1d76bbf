"""Feedback that names the cause of a fault, or of a low speed."""

import re

import pytest

from kernelbench_env import cli
from kernelbench_env.harness.messages import Examine, Load, OwnKernel, Profile
from kernelbench_env.judge.advice import Chip, Limits, advice
from kernelbench_env.runner.alone import FINISHED, examine
from kernelbench_env.verdict import Status
from tests.judge.test_any_problem import answer, problem_of
from tests.support.commands import ROOT
from tests.support.kernels import SQUARE, make_problem, square_solution

RELU = problem_of({"forward": "return x.relu()"})


def line_of(code, text):
    [number] = [n for n, line in enumerate(code.split("\n"), 1) if text in line]
    return number


async def test_a_crash_names_its_line_and_the_end_of_what_was_printed(scorer):
    prints = "for n in range(200_000): print('step', n)\n__import__('ctypes').CDLL(None).puts(b'from C')"
    verdict = await scorer.score(RELU, code := answer(f"{prints}\next.write_to(8)"))
    assert f"At line {line_of(code, 'ext.write_to(8)')}, in forward: ext.write_to(8)" in verdict.feedback, verdict
    assert verdict.feedback.endswith("step 199999\nfrom C") and "step 19999\n" not in verdict.feedback


async def test_a_build_without_optimisation_is_told_so(scorer):
    assert "without optimisation" in (await scorer.score(SQUARE, square_solution())).feedback
    assert "without optimisation" not in (await scorer.score(RELU, answer("return ext.rectify(x)"))).feedback


async def test_only_a_person_is_shown_values(scorer):
    problem = problem_of({"forward": "return x.relu() + 1234.5", "inputs": "torch.randn(8, 8) * 1e-9"})
    code = answer("y = ext.rectify(x) + 1234.5; y[3, 5] = 77; return y")
    profiled, debugged = [await scorer.score(problem, code, depth) for depth in ("profile", "debug")]
    assert "[3, 5]: expected 1234.5, got 77" in debugged.values
    assert "need a GPU" in profiled.findings and "1234" not in profiled.feedback + profiled.values + debugged.feedback


def test_score_debug_prints_what_the_model_is_told_and_more(fake_scorer, monkeypatch, tmp_path, capsys):
    async def score(problem, completion, depth, plain=fake_scorer.score):
        return (await plain(problem, completion)).model_copy(update={"findings": depth, "values": "expected 3"})

    monkeypatch.setattr(fake_scorer, "score", score)
    (tmp_path / "answer").write_text("wrong The last row differs.")
    assert cli.main(["score", "starter/relu", str(tmp_path / "answer"), "--debug"]) == 0
    assert re.search(r"output is wrong.\s+The last row differs.*\sdebug\s+expected 3", capsys.readouterr().out, re.S)


REPORT = "========= Invalid __global__ read\n=========     at k in submission.py:3\n========= \n"


@pytest.mark.parametrize(
    ("printed", "then", "seconds", "trouble"),
    [
        (FINISHED, "exit", 60, ""),
        (REPORT, "exec sleep 99", 60, "the run ended early."),
        (REPORT.removesuffix("========= \n"), "exec sleep 99", 1, "it took more than 1 s."),
    ],
)
def test_a_tool_runs_until_it_ends_or_has_made_a_whole_report(tmp_path, printed, then, seconds, trouble):
    command = ("sh", "-c", f"printf '{printed}'; {then}")
    examined = examine(Examine(Load("", ()), {}, "strict", "tf32", command, seconds), tmp_path)
    assert (examined.output, examined.trouble) == (printed, trouble)


H100 = Chip(multiprocessors=132, threads=2048, registers=65536, shared_bytes=228 << 10)
USUAL = {"name": "k", "ms": 1, "blocks": 9999, "threads": 256, "shared_bytes": 0, "registers": 32, "local_bytes": 0}


@pytest.mark.parametrize(
    ("kernel", "kernel_ms", "said"),
    [
        ({"local_bytes": 512}, 1, "`k` spills: each thread keeps 512 bytes"),
        ({"blocks": 8}, 1, "too few blocks: 8, for 132"),
        ({"threads": 8}, 1, "occupancy of at most 12%, because of its blocks of 8 threads"),
        ({"registers": 255}, 1, "because of its 255 registers"),
        ({"shared_bytes": 200_000}, 1, "because of its 200000 bytes of shared memory"),
        ({}, 5, "busy for only 20% of the call"),
        ({}, 1, "It reaches 10% of the memory bandwidth"),
        ({"blocks": 8}, 0.12, "limited by the device's memory bandwidth"),
    ],
)
def test_what_limits_a_kernel(kernel, kernel_ms, said):
    profile = Profile(steps=(), own_ms=1, kernels=3, costliest=OwnKernel(**USUAL | kernel))
    assert said in (told := advice(kernel_ms, profile, Limits(0.1, 0.1, 1), H100, ())) and told.count(". ") == 0


def test_a_limit_that_the_reference_beats_is_not_quoted():
    assert advice(1, None, Limits(0.9, 0.9, reference_ms=0.25), None, ()) == ""


CUDA, TRITON = ((ROOT / f"tests/kernels/extensions/faulty_{name}.py").read_text() for name in ("cuda", "triton"))
SMALL, LARGE = (make_problem("return x * x + 1", f"torch.randn({rows}, 1024)") for rows in (256, 1 << 16))
FAULTS = [
    *((CUDA, name) for name in ("far_store", "far_load", "misaligned", "shared_overrun", "null_table")),
    *((TRITON, name) for name in ("far_store", "far_load", "wrapped_offset", "wrong_stride", "second_of_two")),
]


def launching(source, name):
    return f"{source}\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return run(x, {name!r})\n"


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "name"), FAULTS, ids=[f"{n}-{name}" for n, (_, name) in enumerate(FAULTS)])
async def test_an_illegal_access_names_its_kernel_and_its_line(gpu_scorer, source, name):
    verdict = await gpu_scorer.score(SMALL, code := launching(source, name), "profile")
    print(verdict.feedback, verdict.findings, sep="\n")
    assert verdict.status is Status.RUNTIME_ERROR and f"`{name}`, defined at line" in verdict.feedback
    assert f"line {line_of(code, f'fault of {name}')} (" in verdict.findings


@pytest.mark.gpu
async def test_the_sanitizer_names_a_race(gpu_scorer):
    verdict = await gpu_scorer.score(SMALL, code := launching(CUDA, "no_barrier"), "debug")
    print(verdict.feedback, verdict.findings, sep="\n")
    assert "Race" in verdict.findings and f"line {line_of(code, 'fault of no_barrier')} (" in verdict.findings


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "name", "said"),
    [
        (CUDA, "local_array", "spills"),
        (CUDA, "tiny_blocks", "blocks of 4 threads"),
        (TRITON, "four_programs", "too few blocks"),
        (TRITON, "row_by_row", "waits for the host"),
        (CUDA, "by_columns", "strided"),
        (TRITON, "plain", "little is left to gain"),
    ],
    ids=lambda value: value[:20].replace('"', ""),
)
async def test_a_slow_kernel_is_told_the_cause(gpu_scorer, source, name, said):
    verdict = await gpu_scorer.score(LARGE, launching(source, name))
    print(verdict.feedback)
    assert said in verdict.feedback


@pytest.mark.gpu
async def test_nsight_compute_reads_the_counters_or_says_why_not(gpu_scorer):
    verdict = await gpu_scorer.score(LARGE, launching(CUDA, "by_columns"), "profile")
    print(verdict.findings)
    assert "loads are not coalesced" in verdict.findings or "ERR_NVGPUCTRPERM" in verdict.findings
