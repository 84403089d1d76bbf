from collections import Counter

import pytest

from kernelbench_env.problems import load_problems, shuffled
from kernelbench_env.rollout import curriculum
from kernelbench_env.rollout.curriculum import Curriculum
from kernelbench_env.runs.records import Outcome
from tests.support.commands import records

PROBLEMS = load_problems("starter")[:4]
USEFUL = PROBLEMS[0].id


def play(sampler, rollouts):
    """Only one problem's groups give a signal."""
    outcomes = []
    for _ in range(rollouts):
        problem = sampler.draw().id
        scores = {"scores": [0, problem == USEFUL], "zero_advantage": [False, False]}
        outcomes.append(Outcome(rollout="r", problem=problem, draw=sampler.number(problem), **scores))
        sampler.learn(outcomes[-1])
    return outcomes


def test_without_a_curriculum_each_epoch_has_every_problem_in_a_new_order():
    drawn = [outcome.problem for outcome in play(Curriculum(PROBLEMS, 0), 40)]
    epochs = {tuple(drawn[start : start + 4]) for start in range(0, 40, 4)}
    assert len(epochs) > 1
    assert {len(set(epoch)) for epoch in epochs} == {4}


def test_an_epochs_order_is_the_seeds_shuffle_even_with_rollouts_in_flight():
    sampler, gone = Curriculum(PROBLEMS, 2), PROBLEMS[1]
    expected = [problem for epoch in range(3) for problem in shuffled(PROBLEMS, 2_000_006 + epoch) if problem != gone]
    assert [sampler.draw({gone.id}) for _ in expected] == expected
    sampler.release(expected[4].id)
    assert sampler.draw({gone.id}) == expected[4]


def test_a_draw_does_not_look_at_every_problem(monkeypatch):
    ranked, rank = [], curriculum.rank
    monkeypatch.setattr(curriculum, "rank", lambda *arguments: ranked.append(arguments) or rank(*arguments))
    play(Curriculum(load_problems("generated/0-499"), 0, 0.1), 1000)
    assert len(ranked) <= 500 + 1000


def test_draws_follow_the_signal_and_starve_no_problem():
    counts = Counter(outcome.problem for outcome in play(Curriculum(PROBLEMS, 0, least_weight=0.1), 460)[200:])
    assert [counts[problem.id] for problem in PROBLEMS] == pytest.approx([200, 20, 20, 20], abs=2)


def test_the_outcomes_alone_bring_a_sampler_back():
    first, resumed = Curriculum(PROBLEMS, 3, 0.1), Curriculum(PROBLEMS, 3, 0.1)
    for outcome in play(first, 37):
        resumed.learn(Outcome.model_validate_json(outcome.model_dump_json()))
    assert [(o.problem, o.draw) for o in play(resumed, 50)] == [(o.problem, o.draw) for o in play(first, 50)]


def test_a_run_with_a_curriculum_favours_the_problem_with_signal(command, tmp_path, run_dir):
    saved = [("starter/relu", "wrong"), ("starter/relu", "correct 2"), ("starter/gelu", "wrong")]
    (tmp_path / "saved.jsonl").write_text("\n".join(f'{{"problem": "{p}", "text": "{text}"}}' for p, text in saved))
    small = {"problems": "starter", "group_size": 2, "max_num_workers": 1, "replay": tmp_path / "saved.jsonl"}
    for total in (10, 20):  # the second goes on from the first
        assert command("process", curriculum=True, total_steps=total, **small)[0] == 0
    assert [group["problem"] for group in records(run_dir / "groups.jsonl")].count("starter/gelu") == 5


@pytest.mark.parametrize(("answers", "share", "warnings"), [(["no_code"], 1, 1), (["wrong", "no_code"], 0, 0)])
def test_a_starved_trainer_is_warned_of_once(command, server, answers, share, warnings):
    _, _, err = command("process", server(*answers), total_steps=25, group_size=2)
    assert f"no_signal_share {share}" in err
    assert err.count("Their samples are mostly `no_code`. Try easier problems") == warnings
