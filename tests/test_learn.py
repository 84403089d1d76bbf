"""The parts of `scripts.learn` that need no vLLM."""

import json
import sys
from pathlib import Path

import pytest

from kernelbench_env import cli
from kernelbench_env.errors import InputError
from kernelbench_env.problems import load_problems
from kernelbench_env.settings import load_config
from scripts.learn import problems, recipe, teacher
from scripts.learn.control import Shuffled
from scripts.learn.recipe import Plan, Recipe


@pytest.mark.parametrize("number", [117, 128, 132])  # a second input, weights by channel, and by feature
async def test_the_teachers_answers_are_correct(scorer, number):
    [problem] = load_problems(f"generated/cpu/{number}")
    verdict = await scorer.score(problem, teacher.answer(problem))
    assert verdict.status == "correct", verdict.feedback


def test_the_teacher_declines_what_is_not_elementwise():
    assert not any(map(teacher.steps, load_problems("generated/cpu/0-199:2-3")))


def test_the_control_deals_out_the_real_runs_scores_whatever_it_is_answered(fake_scorer, server, settings, tmp_path):
    def scores(name, answers, **options):
        flags = settings(server(*answers), total_steps=8, run_dir=tmp_path / name)
        assert cli.main(["process", *flags], **options) == 0
        return [json.loads(line)["scores"] for line in (tmp_path / name / "groups.jsonl").read_text().splitlines()]

    real = scores("rl-from-0", ["correct 2", "wrong", "compile_error", "no_code"])
    dealt = scores("control-from-0", ["no_code"], environment=Shuffled)
    assert list(map(sorted, dealt)) == list(map(sorted, real))
    assert len(set(map(tuple, dealt))) > 1


@pytest.fixture
def few_problems(monkeypatch):
    monkeypatch.setattr(problems, "training", lambda: load_problems("generated/cpu/117,generated/cpu/128"))
    monkeypatch.setattr(problems, "held_out", lambda count: load_problems("generated/cpu/132"))


@pytest.mark.usefixtures("few_problems")
def test_a_folder_keeps_its_plan_and_its_problems(tmp_path):
    Recipe(tmp_path, Plan(), sys.executable)
    assert load_config(str(tmp_path / "config.yaml"), {}).env.eval_problems == "generated/cpu/132"
    with pytest.raises(InputError, match="another plan"):
        Recipe(tmp_path, Plan(rl_steps=1), sys.executable)


@pytest.mark.usefixtures("few_problems")
def test_training_that_was_stopped_takes_only_the_steps_that_are_left(tmp_path, monkeypatch):
    legs = []

    def train_for_three_steps(self, name, module, command, *arguments):
        given = dict(zip(arguments[::2], arguments[1::2], strict=True))
        legs.append((given["--openai.model_name"].name, steps := given["--env.total_steps"]))
        for step in range(1, min(steps, 3) + 1):
            (adapter := given["--env.run_dir"] / f"checkpoints/adapter_step_{step}").mkdir(parents=True)
            (adapter / "adapter_config.json").touch()
        if steps > 3:
            adapter.with_name("adapter_step_4").mkdir()  # half written
            raise KeyboardInterrupt

    monkeypatch.setattr(Recipe, "_run", train_for_three_steps)
    monkeypatch.setattr(recipe, "_merged", lambda model, adapter, merged: merged)
    run = Recipe(tmp_path, Plan(rl_steps=8, leg_steps=4), sys.executable)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run.reinforce("rl", Path("warm"))
    for _ in range(2):
        model, adapter = run.reinforce("rl", Path("warm"))
        assert (model.name, adapter) == ("rl-6", tmp_path / "rl-from-6/checkpoints/adapter_step_2")
    assert legs == [("warm", 4), ("rl-3", 4), ("rl-6", 2)]
