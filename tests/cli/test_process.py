import json

import pytest

from kernelbench_env.problems import load_problems
from kernelbench_env.runs.records import Outcome, Sample
from kernelbench_env.settings import load_config
from tests.support.commands import records

STARTER = [problem.id for problem in load_problems("starter")]


def test_a_run_folder_holds_what_was_asked_for(command, server, fake_scorer, run_dir):
    status, out, err = command("process", server("correct 2", "wrong"), problems="starter", total_steps=5)
    assert status == 0
    assert fake_scorer.most_at_once > 4
    assert not fake_scorer.open
    assert "2.00x" in out
    assert "correctness 0.5" in err
    assert "Best recent sample" in err

    samples = [Sample(**record) for record in records(run_dir / "samples.jsonl")]
    rewards = {(sample.rollout, sample.episode): sample.reward for sample in samples}
    groups = records(run_dir / "groups.jsonl")
    assert len(rewards) == 20
    assert len({group["problem"] for group in groups}) == 5
    for group in groups:
        assert group["format"] == 1
        assert group["scores"] == [rewards[group["rollout"], episode] for episode in range(4)]
    assert load_config(str(run_dir / "settings.yaml")).env.total_steps == 5


def test_an_unscored_sample_gets_its_siblings_mean_and_no_advantage(command, server, run_dir):
    command("process", server("correct 2", "unscored", "wrong", "no_code"))
    [group] = records(run_dir / "groups.jsonl")
    first, unscored, *others = group["scores"]
    assert unscored == pytest.approx((first + sum(others)) / 3)
    assert group["overrides"] == [{}, {"set_advantage_to_zero": True}, {}, {}]
    assert [sample["reward"] for sample in records(run_dir / "samples.jsonl")].count(None) == 1


def test_the_mean_of_equal_siblings_is_no_rounding_error_away(command, server, run_dir):
    command("process", server("wrong", "wrong", "wrong", "unscored"))
    assert len(set(records(run_dir / "groups.jsonl")[0]["scores"])) == 1


@pytest.mark.parametrize(
    ("answers", "changes", "cause"),
    [
        (["unscored"], {}, "unscored"),
        (["wrong", "unscored"], {"ensure_scores_are_not_same": True}, "no_signal"),
        (["wrong and long"], {"ignore_cut_off": True, "max_token_length": 5}, "cut_off"),
    ],
)
def test_a_dropped_group_is_counted_by_cause(command, server, run_dir, answers, changes, cause):
    status, _, err = command("process", server(*answers), **changes)
    assert status == 1
    assert f"Causes: 1 {cause}" in err
    assert [Outcome(**record).dropped for record in records(run_dir / "outcomes.jsonl")] == [cause]


def test_dropped_groups_are_made_up_for(command, server, run_dir):
    command("process", server(*["unscored"] * 4, *["wrong"] * 4), total_steps=3, max_num_workers=1)
    assert len(records(run_dir / "groups.jsonl")) == 3
    assert len(records(run_dir / "outcomes.jsonl")) == 6


def test_a_run_that_drops_everything_stops(command, server):
    status, _, err = command("process", server("wrong"), total_steps=8, ensure_scores_are_not_same=True)
    assert status == 1
    assert "groups in a row were dropped" in err


def test_untrainable_problems_are_left_out_with_the_reason(command, server, fake_scorer, run_dir):
    fake_scorer.untrainable = set(STARTER[2:])
    status, _, err = command("process", server("wrong"), problems="starter", eval_fraction=0, total_steps=6)
    assert status == 0
    assert f"Leaving out {STARTER[2]}: its output is constant" in err
    assert {group["problem"] for group in records(run_dir / "groups.jsonl")} == set(STARTER[:2])
    assert sorted(fake_scorer.audited) == sorted(STARTER)


@pytest.mark.parametrize(("protocol", "expected"), [("strict", 2), ("kernelbench", 0)])
def test_no_trainable_problem_is_an_error_under_strict(command, server, fake_scorer, protocol, expected):
    fake_scorer.untrainable = {"starter/relu"}
    status, _, err = command("process", server("wrong"), protocol=protocol)
    assert status == expected
    assert ("No problem is left" in err) == bool(expected)


def test_losing_the_last_device_stops_the_run_and_keeps_what_was_scored(command, server, fake_scorer, run_dir):
    status, _, err = command("process", server("wrong", "no_device", "hang", "hang"))
    assert status == 1
    assert "closed with 0 calls running" in err
    assert err.endswith("error: No device is left in service.\n")
    assert (run_dir / "report.html").is_file()
    assert [sample["text"] for sample in records(run_dir / "samples.jsonl")] == ["wrong"]


def test_model_text_is_not_markup_or_control_codes(command, server):
    _, out, err = command("process", server("wrong [/bold] \x1b[2J"))
    assert "[/bold]" in out
    assert "\x1b" not in out + err


def test_a_runs_samples_can_be_replayed(command, server, run_dir, tmp_path):
    command("process", server("correct 2", "wrong"))
    status, _, _ = command("process", replay=run_dir / "samples.jsonl", run_dir=tmp_path / "again", problems="starter")
    assert status == 0
    [first], [again] = records(run_dir / "groups.jsonl"), records(tmp_path / "again" / "groups.jsonl")
    assert (again["tokens"], again["scores"]) == (first["tokens"], first["scores"])


@pytest.mark.parametrize(
    ("line", "message"),
    [("{oops", "line 2: not valid JSON"), ("[]", "line 2: not an object"), ('{"problem": "9/9", "text": ""}', "9/9")],
)
def test_a_bad_replay_file_is_explained(command, tmp_path, line, message):
    (tmp_path / "saved.jsonl").write_text("\n" + line)
    status, _, err = command("process", replay=tmp_path / "saved.jsonl")
    assert status == 2
    assert message in err


def test_examples_are_called_examples_and_give_way_to_a_server(command, server, tmp_path):
    assert "example answers" in command("process", replay="examples")[1]
    assert "example answers" not in command("process", server("wrong"), replay="examples", run_dir=tmp_path / "b")[1]


def test_a_run_folder_that_cannot_be_written_is_explained(command, server, run_dir):
    run_dir.write_text("a file is in the way")
    status, _, err = command("process", server("wrong"))
    assert status == 1
    assert "Cannot write" in err


def test_evaluate_saves_correctness_and_fast_p_of_the_held_out_problems(command, server, run_dir, tmp_path):
    answers = server("correct 0.5", "correct 1", "correct 1.5", "wrong", "unscored")
    held_out = {"problems": "starter", "eval_fraction": 0.25}
    status, out, _ = command("evaluate", answers, eval_samples=5, eval_temperature=0, **held_out)
    assert status == 1
    assert "0.750" in out
    [evaluation] = records(run_dir / "evaluations.jsonl")
    assert evaluation["correctness"] == 0.75
    assert evaluation["fast_p"] == {"0": 0.75, "1": 0.25, "1.2": 0.25, "2": 0}
    assert evaluation["statuses"]["unscored"] == evaluation["problems"]

    command("process", answers, run_dir=tmp_path / "train", **held_out)
    drawn = [{s["problem"] for s in records(folder / "samples.jsonl")} for folder in (run_dir, tmp_path / "train")]
    assert sorted([*drawn[0], *drawn[1]]) == sorted(STARTER)


def test_wandb_gets_metrics_and_rollouts_but_no_key(command, server, tmp_path, monkeypatch):
    import wandb

    secret = "sk-do-not-print-0123"
    monkeypatch.setattr("sys.argv", ["kernelbench-env", "--openai.api_key", secret])
    for variable in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    status, _, err = command("process", server("correct 2", "wrong"), "--openai.api_key", secret, use_wandb=True)
    wandb.teardown()
    assert status == 0, err
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/mean_reward" in log.read_bytes()
    assert b"groups/dropped/no_signal" in log.read_bytes()
    assert not [path for path in log.parent.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    [table] = log.parent.rglob("*.table.json")
    assert json.loads(table.read_text())["data"][0][-1] == "correct 2"
