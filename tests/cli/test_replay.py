import json
import shutil

import pytest
import yaml

from kernelbench_env import cli, scorers
from kernelbench_env.problems import load_problem
from kernelbench_env.runs.records import Evaluation
from tests.support.commands import flags, records
from tests.support.recorded import sample, solution, write_run

RELU = load_problem("starter/relu")
THIRTEEN = {
    "starter/relu": [f"correct {n}" for n in range(1, 10)],
    "starter/gelu": ["wrong a", "correct 2", "timeout"],
    "starter/axpy": ["wrong b"],
}


@pytest.fixture
def replay(fake_scorer, tmp_path, capsys):
    """Replays with no other flags than those given. Returns the new folder, or what went wrong."""

    def run(source, command="evaluate", status=0, **settings):
        folder = settings.setdefault("run_dir", tmp_path / f"replay-{len(list(tmp_path.iterdir()))}")
        ended = cli.main([command, *flags(replay=source, **settings)])
        err = capsys.readouterr().err
        assert ended == status, err
        return err if status else folder

    return run


@pytest.fixture
def answers(tmp_path):
    lines = [json.dumps({"problem": problem, "text": text}) for problem, texts in THIRTEEN.items() for text in texts]
    (tmp_path / "answers.jsonl").write_text("\n".join(lines))
    return tmp_path / "answers.jsonl"


def column(folder, name):
    return sorted(sample[name] for sample in records(folder / "samples.jsonl"))


def results(folder):
    return {
        key: value for key, value in records(folder / "evaluations.jsonl")[-1].items() if key not in ("time", "model")
    }


@pytest.mark.parametrize("command", ["evaluate", "process"])
def test_each_answer_counts_once(replay, answers, command):
    folder = replay(answers, command)
    assert column(folder, "text") == sorted(text for texts in THIRTEEN.values() for text in texts)
    assert len(column(replay(answers, command, run_dir=folder), "text")) == 13  # nothing is left to resume
    assert cli.main(["inspect", str(folder)]) == 0
    if command == "evaluate":
        assert (results(folder)["samples"], results(folder)["correctness"]) == (13, 10 / 13)
        assert results(replay(folder, eval_samples=2)) == results(folder)


def test_a_resumed_replay_keeps_the_settings_that_it_began_under(replay, answers):
    source = replay(answers, "process", group_size=4)
    folder = replay(source, "process", group_size=8, total_steps=1)
    stored = yaml.safe_load((folder / "settings.yaml").read_text())
    stored["env"]["language"] = None  # as release 0.1.0 left it, which took no settings from a replay's source
    (folder / "settings.yaml").write_text(yaml.safe_dump(stored))
    replay(source, "process", run_dir=folder, total_steps=2)
    assert [len(group["scores"]) for group in records(folder / "groups.jsonl")] == [8, 8]
    assert "env.group_size was 8, and is now 4" in replay(source, "process", status=2, run_dir=folder, group_size=4)


def test_a_replay_is_not_resumed_with_other_answers(replay, answers):
    folder = replay(answers)
    with answers.open("a") as file:
        file.write('\n{"problem": "starter/axpy", "text": "correct"}')
    assert "answers in env.replay have changed" in replay(answers, status=2, run_dir=folder)


def test_an_episode_ends_with_its_saved_turns(replay, tmp_path):
    turns = [(0, 1, "wrong"), (0, 2, "timeout"), (0, 3, "correct"), (1, 1, "correct 2")]
    lines = [{"problem": RELU.id, "rollout": "r", "episode": e, "turn": turn, "text": text} for e, turn, text in turns]
    (tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, lines)))
    played = records(replay(tmp_path / "turns.jsonl") / "samples.jsonl")
    assert sorted((each["episode"], each["turn"], each["text"]) for each in played) == turns


@pytest.mark.parametrize("regrade", [False, True])
def test_an_evaluation_is_given_back_exactly(command, server, fake_scorer, replay, run_dir, regrade):
    fake_scorer.untrainable = {"starter/gelu"}
    shape = {"problems": "starter/relu,starter/gelu,starter/axpy,starter/matmul", "eval_fraction": 1, "max_turns": 2}
    assert command("evaluate", server("correct 2", "wrong", "wrong", "timeout", "no_code"), **shape)[0] == 0
    interrupted = records(run_dir / "samples.jsonl")[0] | {"rollout": "interrupted"}
    with (run_dir / "samples.jsonl").open("a") as file:
        file.write(json.dumps(interrupted) + "\n")
    assert results(run_dir)["left_out"] and "pass@4" in results(run_dir)["metrics"]
    assert results(replay(run_dir, regrade=regrade)) == results(run_dir)


def test_of_a_training_run_the_latest_evaluation_is_taken(replay, tmp_path):
    def evaluated(step, rollout, text):
        return sample("wrong", problem=RELU.id, phase="eval", step=step, rollout=rollout, text=text, episodes=1)

    counts = {"problems": 1, "samples": 1, "statuses": {}, "left_out": {}, "fast_p": {}}
    stored = [evaluated(0, "a", "first"), evaluated(5, "b", "interrupted"), evaluated(5, "c", "latest")]
    done = [Evaluation(step=step, correctness=0, mean_reward=0, cut_off=0, **counts) for step in (0, 5)]
    stored += [evaluated(9, "d", "under way"), sample(2, problem=RELU.id, text="trained")]
    run = write_run(tmp_path / "trained", stored, {"problems": "starter", "group_size": 1}, evaluations=done)
    assert column(replay(run), "text") == ["latest"]
    assert column(replay(run, "process"), "text") == ["trained"]


def test_a_new_reward_needs_no_scorer(replay, answers, monkeypatch):
    first = replay(answers, "process", protocol="kernelbench", group_size=4)
    monkeypatch.delattr(scorers, "open_scorer")
    again = replay(first, "process", reward="kevin")
    assert column(again, "reward") == sorted([0, 0, 0, 2.3, *(0.3 + n for n in range(1, 10))])
    assert len(records(again / "groups.jsonl")) == len(records(first / "groups.jsonl")) == 5
    assert "protocol: kernelbench" in (again / "settings.yaml").read_text()
    assert "needs protocol: strict" in replay(first, "process", status=2, reward="roofline")


@pytest.mark.parametrize("change", [{"precision": "fp32"}, {"devices": "cpu"}, {"regrade": True}, "release"])
def test_verdicts_are_not_kept_under_other_grading(replay, answers, fake_scorer, change):
    first = replay(answers)
    if change == "release":
        (first / "run.json").write_text(json.dumps(json.loads((first / "run.json").read_text()) | {"version": "0.1.0"}))
    fake_scorer.down = True
    assert "Unscored samples: 10" in replay(first, status=1, **{} if change == "release" else change)


def test_a_run_that_is_older_than_a_setting_keeps_its_verdicts_under_the_default(replay, answers, fake_scorer):
    first = replay(answers)
    stored = (first / "settings.yaml").read_text()
    assert "  timed_calls: 6\n" in stored
    (first / "settings.yaml").write_text(stored.replace("  timed_calls: 6\n", ""))
    fake_scorer.down = True
    assert column(replay(first), "reward") == column(first, "reward")
    assert "Unscored samples: 10" in replay(first, status=1, timed_calls=18)


def test_an_evaluation_gets_the_verdicts_that_it_lacked(replay, answers, fake_scorer, tmp_path):
    fake_scorer.down = True
    replay(answers, status=1, run_dir=tmp_path / "gaps")
    fake_scorer.down, score, scored = False, fake_scorer.score, []
    fake_scorer.score = lambda problem, text: scored.append(text) or score(problem, text)
    assert results(replay(tmp_path / "gaps"))["correctness"] == 10 / 13
    assert len(scored) == 10


def test_kernelbench_files_keep_their_names(replay, tmp_path):
    rows = [{"code": RELU.source + f"# {n}", "level": 4, "problem_id": n, "name": "relu"} for n in (1, 12)]
    (dataset := tmp_path / "dataset.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder := tmp_path / "runs" / "mine").mkdir(parents=True)
    names = [f"level_4_problem_{p}_sample_{s}_kernel.py" for p, s in [(1, 2), (1, 10), (12, 0)]]
    for name in names:
        (folder / name).write_text("\ufeff" + solution(name), newline="\r\n")
    (folder / "eval_results.json").write_text("{}")

    played = replay(folder, dataset=dataset)
    found = sorted((s["problem"], s["episode"], s["file"], s["text"]) for s in records(played / "samples.jsonl"))
    assert [each[2:] for each in found] == [(name, solution(name)) for name in names]
    assert cli.main(["export", str(played), "--format", "kernelbench", "--out", str(tmp_path / "out")]) == 0
    assert {path.name: path.read_text() for path in tmp_path.glob("out/runs/*/*")} == {n: solution(n) for n in names}
    assert f"such as {folder}" in replay(folder.parent, status=2)


def test_a_changed_problem_is_refused_by_name(command, server, replay, run_dir, tmp_path):
    (problems := tmp_path / "problems").mkdir()
    for name in ("edited.py", "same.py"):
        (problems / name).write_text(f"{RELU.source}# {name}")
    same, model = {"problems": problems, "eval_fraction": 0}, server("wrong")
    assert command("process", model, **same)[0] == 0
    copied = shutil.copy(run_dir / "samples.jsonl", tmp_path / "copied.jsonl")
    (problems / "edited.py").write_text(f"{RELU.source}\nsize = 2")
    status, _, resumed = command("process", model, total_steps=4, **same)
    assert status == 2
    for err in (resumed, replay(run_dir, status=2), replay(copied, status=2, problems=problems)):
        assert "a problem edited.py that has changed" in err
    assert set(column(replay(run_dir, problems=problems / "same.py"), "problem")) == {"same.py"}
