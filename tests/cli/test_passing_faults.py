"""A fault that passes leaves no mark on a run, and one that lasts is never passed off as a result."""

import json
import logging
import os
import signal
import threading

import pytest

from kernelbench_env.cli import reported
from kernelbench_env.problems import load_problems
from kernelbench_env.rollout import pause
from tests.support.commands import records

TWO = {"problems": "starter/relu,starter/gelu", "eval_fraction": 1}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pause, "PROBE_SECONDS", 0.01)


def test_an_evaluation_with_gaps_fails_and_running_it_again_scores_them(command, server, fake_scorer, run_dir):
    fake_scorer.down = True
    status, _, err = command("evaluate", server("correct 2", "wrong"), **TWO)
    assert status == 1 and "incomplete. Unscored samples: 4" in err
    before = records(run_dir / "samples.jsonl")

    fake_scorer.down = False
    assert command("evaluate", server("no_code"), **TWO)[0] == 0
    after = records(run_dir / "samples.jsonl")
    assert [sample["text"] for sample in after] == [sample["text"] for sample in before]
    assert all(sample["reward"] is not None for sample in after)
    assert [evaluation["correctness"] for evaluation in records(run_dir / "evaluations.jsonl")] == [0, 0.5]


@pytest.mark.parametrize(("name", "changes"), [("evaluate", {}), ("process", {}), ("process", {"total_steps": 4})])
def test_a_failed_audit_is_tried_again(command, server, fake_scorer, run_dir, name, changes):
    fake_scorer.failing_audits = 1
    shape = TWO | {"eval_fraction": int(name == "evaluate"), "max_num_workers": 1}
    assert command(name, server("wrong"), **shape, **changes)[0] == 0
    assert len({sample["problem"] for sample in records(run_dir / "samples.jsonl")}) == 2


@pytest.mark.parametrize("name", ["evaluate", "process"])
def test_an_audit_that_keeps_failing_fails_the_run_which_can_go_on(command, server, fake_scorer, run_dir, name):
    fake_scorer.failing_audits = 3
    shape = TWO | {"eval_fraction": int(name == "evaluate")}
    assert [command(name, server("wrong"), **shape)[0] for _ in range(2)] == [1, 0]
    assert len(records(run_dir / "samples.jsonl")) == 8


def test_audit_fails_if_it_could_not_finish(command, fake_scorer):
    fake_scorer.failing_audits = 1
    status, _, err = command("audit")
    assert status == 1 and "could not finish the audit of starter/relu" in err


def test_a_run_pauses_while_most_samples_are_unscored(command, server, fake_scorer, run_dir, monkeypatch):
    def mend(record):
        fake_scorer.down &= "Pausing" not in record.getMessage()
        return True

    fake_scorer.down = True
    monkeypatch.setattr(logging.getLogger(pause.__name__), "filters", [mend])
    status, _, err = command("process", server(*["correct"] * 3, "wrong"), total_steps=3, max_num_workers=1)
    assert status == 0
    assert "75% of the latest samples are unscored" in err and "The host is in trouble" in err and "works again" in err
    assert [o["dropped"] for o in records(run_dir / "outcomes.jsonl")] == ["unscored"] * pause.ROLLOUTS + [None] * 3


def test_a_pause_that_does_not_end_stops_the_run(command, server, monkeypatch):
    monkeypatch.setattr(pause, "GIVE_UP_SECONDS", 0)
    status, _, err = command("process", server(*["unscored disk full"] * 3, "wrong"), total_steps=2)
    assert status == 1 and err.endswith("Most samples have been unscored for 0 s. disk full\n")


def test_one_pass_that_lost_most_of_its_groups_fails(command, tmp_path):
    texts = {"starter/relu": "wrong", "starter/gelu": "unscored", "starter/axpy": "unscored"}
    (saved := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"problem": p, "text": texts[p]}) for p in texts))
    status, _, err = command("process", replay=saved, problems="starter")
    assert status == 1 and "Most groups could not be scored" in err


def test_evaluate_does_not_go_on_with_other_questions(command, server, tmp_path):
    def write_dataset(name, source):
        (tmp_path / name).write_text(json.dumps({"code": source, "level": 1, "problem_id": 1, "name": None}))
        return tmp_path / name

    source, prompts, answers = load_problems("starter/relu")[0].source, tmp_path / "prompts", server("wrong")
    prompts.mkdir()
    (prompts / "system.jinja").write_text("Be quick.")
    same = {"problems": "1", "dataset": write_dataset("a.jsonl", source), "prompts": prompts}
    assert command("evaluate", answers, **same)[0] == 0
    assert command("evaluate", answers, **same | {"dataset": write_dataset("moved.jsonl", source)})[0] == 0
    for change, message in [
        ({"dataset": write_dataset("b.jsonl", f"{source}\nsize = 2")}, "problem 1/1 that has changed"),
        ({"thinking_mode": True}, "env.thinking_mode was False"),
        ({"prompts": tmp_path}, "env.prompts was"),
    ]:
        status, _, err = command("evaluate", answers, **same | change)
        assert status == 2 and message in err
    (prompts / "system.jinja").write_text("Be careful.")
    assert "templates in env.prompts have changed" in command("evaluate", answers, **same)[2]


@pytest.mark.parametrize("during", ["the run", "the report"])
def test_a_signal_does_not_wait_for_a_long_report(command, server, fake_scorer, monkeypatch, during):
    over = threading.Event()

    def endless_report(_):
        if during == "the report":
            os.kill(os.getpid(), signal.SIGTERM)
        over.wait()

    async def signal_and_score(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return await score(arguments[0], "hang")

    score = fake_scorer.score
    monkeypatch.setattr(reported, "write_report", endless_report)
    monkeypatch.setattr(reported, "SECONDS_AFTER_SIGNAL", 0.05)
    if during == "the run":
        fake_scorer.score = signal_and_score
    status, _, err = command("process", server("wrong"), group_size=1)
    over.set()
    assert status == 128 + signal.SIGTERM and "`kernelbench-env report " in err


def test_replay_lines_without_an_episode_are_episodes_of_their_rollout(command, tmp_path, run_dir):
    turns = [("wrong a", 1), ("wrong b", 1), ("timeout a", 2), ("timeout b", 2)]
    lines = [{"problem": "starter/relu", "rollout": 0, "text": text, "turn": turn} for text, turn in turns]
    (tmp_path / "saved.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert command("process", replay=tmp_path / "saved.jsonl", group_size=2, max_turns=2)[0] == 0
    played = sorted((s["turn"], s["episode"], s["text"]) for s in records(run_dir / "samples.jsonl"))
    assert [text for *_, text in played] == [text for text, _ in turns]
