"""The parts of `scripts.learn` that need no vLLM."""

import signal
import sys
from contextlib import contextmanager

import pytest
import torch

from kernelbench_env.errors import InputError
from kernelbench_env.settings import load_config
from kernelbench_env.system.programs import started
from scripts.learn import problems, recipe, teacher
from scripts.learn.recipe import Plan, Recipe
from tests.support.recorded import sample, write_run

TRAINING, HELD_OUT = problems.split(Plan().held_out)


@pytest.mark.parametrize("style", ["slow", "fast", "lazy"])
async def test_the_teachers_answers_are_correct_and_only_the_lazy_leave_work(scorer, style):
    verdict = await scorer.score(TRAINING[1].problem, teacher.answer(TRAINING[1], style))
    assert verdict.status == "correct", verdict.feedback
    assert bool(verdict.left_to_torch) == (style == "lazy")


def test_every_operator_means_the_same_in_cpp():
    x = torch.linspace(-20, 20, 81)
    names = {"x": x, "torch": torch, "F": torch.nn.functional}
    names |= {"fabsf": torch.abs, "fmaxf": torch.clamp_min, "fminf": torch.clamp_max}
    for in_torch, in_cpp in {pair for chain in TRAINING for pair in zip(chain.in_torch, chain.in_cpp, strict=True)}:
        torch.testing.assert_close(eval(in_cpp.replace("f)", ")"), names), eval(in_torch, names))


def test_a_folder_keeps_its_plan_and_trains_on_nothing_like_a_held_out_problem(tmp_path):
    Recipe(tmp_path, Plan(), sys.executable)
    split = load_config(str(tmp_path / "config.yaml"), {}).env.split()
    assert set(split.held_out) == {chain.problem for chain in HELD_OUT} and len(split.held_out) == 100
    operators = [{frozenset(problem.name.split("_")) for problem in side} for side in split]
    assert len(split.train) > 500 and not operators[0] & operators[1]
    with pytest.raises(InputError, match="another plan"):
        Recipe(tmp_path, Plan(rl_steps=1), sys.executable)


def test_training_is_killed_once_and_then_runs_to_its_end(tmp_path, monkeypatch):
    train = "[ -d rl ] && exec mkdir rl/checkpoints/final_adapter; mkdir -p rl/checkpoints/adapter_step_4; sleep 600"
    runs = []

    @contextmanager
    def stand_in(self, name, *command):
        with started(name, ["sh", "-c", train], {"PATH": "/usr/bin:/bin"}, folder=tmp_path) as program:
            runs.append((command, program.process))
            yield program

    monkeypatch.setattr(Recipe, "_started", stand_in)
    for _ in range(2):
        assert Recipe(tmp_path, Plan(rl_steps=8), sys.executable).reinforce(tmp_path / "warm").is_dir()
    (first, killed), (second, finished) = runs
    assert (first, killed.returncode, finished.returncode) == (second, -signal.SIGKILL, 0)


@pytest.mark.slow
def test_it_ends_with_the_lazy_answers_and_the_comparison(tmp_path, capfd):
    lazy = {"own_speedup": 1, "own_share": 0.3, "left_to_torch": [{"name": "relu", "share": 0.7}]}
    before = write_run(tmp_path / "warm", [sample(1.0, lazy, phase="eval")])
    after = write_run(tmp_path / "rl", [sample(2.0, {"own_speedup": 2, "own_share": 1}, phase="eval")])
    assert recipe.compare(before, after) == 0
    out = capfd.readouterr().out
    assert "warm: 1 of 1 answers" in out and "rl: 0 of 1 answers" in out and "fast_1" in out
