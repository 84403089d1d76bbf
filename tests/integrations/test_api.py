import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelbench_env
from kernelbench_env import BlockingGrader, Grader, open_grader
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.examples import example_answers
from kernelbench_env.problems import load_problems
from kernelbench_env.rewards import RECIPES
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Audit, Status, Verdict

RELU = "starter/relu"


def test_importing_the_package_loads_nothing_more():
    code = "import sys, kernelbench_env; print(*(m for m in sys.modules if m.startswith(('kernelb', 'torch', 'pyd'))))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["kernelbench_env"]


def test_every_public_name_resolves():
    assert [getattr(kernelbench_env, name).__name__ for name in kernelbench_env.__all__] == kernelbench_env.__all__
    assert not hasattr(kernelbench_env, "Grater")


async def test_a_real_kernel_is_graded(scorer):
    grader = Grader(scorer, EnvSettings(problems="starter"))
    good, prose = await grader.grade_group(RELU, [example_answers("cpp")[RELU][0], "I cannot."])
    assert (good.verdict.status, prose.verdict.status) == (Status.CORRECT, Status.NO_CODE)
    assert good.reward == RECIPES["default"](good.verdict, grader.settings) > 0.1
    assert prose.reward == 0


async def test_settings_come_from_a_config_and_keywords(fake_scorer):
    async with open_grader("starter", reward="kevin", length_penalty=0.1, max_token_length=100) as grader:
        assert (await grader.grade(RELU, "correct 2", tokens=50)).reward == pytest.approx(2.25)
        assert (await grader.grade(RELU, "unscored")).reward is None
        assert "class Model" in grader.messages(RELU)[-1]["content"]
    assert not fake_scorer.open


async def test_keys_are_masked_in_what_a_submission_says(fake_scorer, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-variable")
    (tmp_path / "config.yaml").write_text("openai: {api_key: sk-in-a-config-file}")
    async with open_grader(tmp_path / "config.yaml") as grader:
        grade = await grader.grade(RELU, "wrong sk-from-the-variable sk-in-a-config-file")
    assert set(grade.verdict.feedback) == {"*", " "}


async def test_a_failed_audit_costs_a_problem_only_that_group(fake_scorer):
    fake_scorer.failing_audits = 1
    async with open_grader() as grader:
        first, second = [(await grader.grade_group(RELU, ["no_code"]))[0].reward for _ in range(2)]
    assert (first, second) == (None, 0)


async def test_a_group_ties_speeds_within_the_noise_and_keeps_the_measurements(fake_scorer):
    async def score(problem, completion):
        speedup = float(completion)
        figures = {"speedup": speedup, "own_speedup": speedup, "own_share": 1, "uncertainty": 0.01}
        return Verdict(status=Status.CORRECT, kernel_ms=1, reference_ms=speedup, **figures)

    fake_scorer.score = score
    async with open_grader() as grader:
        grades = await grader.grade_group(RELU, ["1.0", "1.01", "2"])
    assert grades[0].reward == grades[1].reward < grades[2].reward
    assert [grade.verdict.speedup for grade in grades] == [1, 1.01, 2]


async def test_cut_off_completions_can_be_ignored(fake_scorer):
    async with open_grader(ignore_cut_off=True, max_token_length=10) as grader:
        assert [grade.reward for grade in await grader.grade_group(RELU, ["no", "no"], [9, 10])] == [0, None]


@pytest.mark.parametrize("order", [("fit", "constant"), ("constant", "fit")])
async def test_two_files_of_one_name_have_their_own_audits(fake_scorer, tmp_path, order):
    async def audit(problem):
        return Audit(trainable="# fit" in problem.source, reason="its output is constant")

    fake_scorer.audit, paid = audit, {}
    async with open_grader() as grader:
        for name in order:
            (tmp_path / name).mkdir()
            (tmp_path / name / "problem.py").write_text(f"{load_problems(RELU)[0].source}# {name}")
            [grade] = await grader.grade_group(str(tmp_path / name / "problem.py"), ["correct"])
            paid[name] = grade.reward is not None
    assert paid == {"fit": True, "constant": False}


async def test_unfit_problems_are_left_out(fake_scorer):
    fake_scorer.untrainable = {RELU}
    async with open_grader(problems="starter", eval_fraction=0) as grader:
        assert {p.id for p in await grader.problems()} == {p.id for p in load_problems("starter")} - {RELU}
        assert grader.left_out == {RELU: "its output is constant"}
        assert [grade.reward for grade in await grader.grade_group(RELU, ["correct"])] == [None]
    async with open_grader(problems=RELU, eval_fraction=0) as grader:
        with pytest.raises(InputError, match="its output is constant"):
            await grader.problems()
        with pytest.raises(InputError, match="eval_fraction is 0"):
            await grader.problems(held_out=True)
    async with open_grader(problems=RELU, protocol="kernelbench") as grader:
        assert [problem.id for problem in await grader.problems()] == [RELU]


def test_a_folders_problems_are_found_by_id(fake_scorer, tmp_path):
    (tmp_path / "mine.py").write_text(load_problems(RELU)[0].source)
    with BlockingGrader(problems=tmp_path) as grader:
        assert grader.grade(grader.problems()[0].id, "correct").reward == pytest.approx(0.65)
    with BlockingGrader(dataset=tmp_path / "not needed") as grader:
        assert grader.grade(str(tmp_path / "mine.py"), "correct").reward == pytest.approx(0.65)


async def test_the_blocking_grader_serves_threads_and_running_loops(fake_scorer):
    with BlockingGrader() as grader, ThreadPoolExecutor(4) as pool:
        grades = pool.map(lambda n: grader.grade(RELU, f"correct {n}"), range(1, 5))
        assert [grade.verdict.speedup for grade in grades] == [1, 2, 3, 4]
        with pytest.raises(HostError, match="No device"):
            grader.grade(RELU, "no_device")
        assert grader.grade(RELU, "wrong").verdict.status is Status.WRONG
    assert not fake_scorer.open


def test_mistakes_are_named(fake_scorer):
    with pytest.raises(InputError, match=r"Did you mean env\.devices"):
        BlockingGrader(device="cpu")
    with pytest.raises(InputError, match="`with` block"):
        BlockingGrader().grade(RELU, "correct")
    with pytest.raises(InputError, match="cannot import"), BlockingGrader(reward="nowhere:nothing"):
        pass
    with BlockingGrader() as grader:
        for problem, completions in ((RELU, "correct"), (RELU, [None]), (19, ["correct"]), ("starter/none", [""])):
            with pytest.raises(InputError):
                grader.grade_group(problem, completions)
