import json

import pytest
from datasets import load_dataset

from kernelbench_env import cli
from kernelbench_env.runs.records import Outcome
from tests.support.commands import records
from tests.support.recorded import answer, sample, solution, write_run


def export(run, *arguments):
    return cli.main(["export", str(run), *map(str, arguments)])


@pytest.fixture
def run(tmp_path):
    later = [{"role": "user", "content": "Fix it."}]
    samples = [
        sample("wrong", episode=0),
        sample(2.0, episode=1),
        sample(0.5, episode=2),
        sample("unscored", episode=3),
        sample(3.0, episode=0, turn=2, messages=later),
        sample(2.0, rollout="b"),
        sample("no_code", rollout="b", episode=1, text="I cannot."),
        sample(9.0, rollout="c", problem="2/7", phase="eval"),
        sample(4.0, rollout="d", problem="starter/relu", cut_off=True),
    ]
    return write_run(tmp_path / "run", samples)


def test_the_datasets_load_and_hold_only_what_should_be_taught(run, tmp_path):
    assert export(run) == 0
    sft, pairs = (
        load_dataset("json", data_files=str(run / "export" / name), split="train", cache_dir=str(tmp_path / "cache"))
        for name in ("sft.jsonl", "preference.jsonl")
    )
    assert list(sft["speedup"]) == [2, 0.5, 3]
    assert sft[0]["completion"] == [{"role": "assistant", "content": answer(2.0)}]
    assert sft[2]["prompt"] == [{"role": "user", "content": "Fix it."}]
    texts = [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs]
    assert texts == [(answer(2.0), answer("wrong")), (answer(2.0), "I cannot.")]


def test_the_selection_can_be_changed(run, tmp_path):
    out = tmp_path / "out"
    assert export(run, "--format", "SFT", "--out", out, "--min-speedup", 2, "--held-out", "--no-reasoning") == 0
    rows = records(out / "sft.jsonl")
    assert [row["speedup"] for row in rows] == [3, 9]
    assert rows[0]["completion"][0]["content"].startswith("Here it is.")
    assert [path.name for path in out.iterdir()] == ["sft.jsonl"]


@pytest.mark.parametrize(("tied", "pairs"), [([0.65, 0.65], 0), ([0.65, 0.7], 1), ([], 0)])
def test_timing_noise_makes_no_preference(tmp_path, tied, pairs):
    outcome = Outcome(rollout="a", problem="1/19", episodes=[0, 1], tied_rewards=tied)
    run = write_run(tmp_path / "run", [sample(1.0), sample(1.1, episode=1)], outcomes=[outcome])
    export(run)
    assert (run / "export/preference.jsonl").exists() == bool(pairs)


def test_kernelbench_gets_every_episodes_last_turn(run):
    export(run, "--format", "kernelbench")
    files = {path.name: path.read_text() for path in (run / "export/runs/run").iterdir()}
    names = [f"level_1_problem_19_sample_{number}_kernel.py" for number in range(6)]
    assert sorted(files) == [*names, "level_2_problem_7_sample_0_kernel.py"]
    assert files[names[0]].strip() == solution(3.0).strip()
    assert files[names[5]].startswith("#")


def test_a_torn_last_line_is_passed_over_and_damage_is_named(run, capsys):
    whole = (run / "samples.jsonl").read_text()
    (run / "samples.jsonl").write_text(whole + '{"format": 1, "roll')
    assert export(run) == 0
    (run / "samples.jsonl").write_text(whole + json.dumps({"format": 1}) + "\n")
    assert export(run) == 2
    assert "samples.jsonl, line 10" in capsys.readouterr().err
    assert len(records(run / "export/sft.jsonl")) == 3


def test_mistakes_are_named(run, tmp_path, capsys):
    for arguments, status, message in [
        ([tmp_path], 2, "not a run folder"),
        ([run, "--min-speedup", "nan"], 2, "--min-speedup"),
        ([run, "--min-speedup", 99, "--format", "sft"], 2, "nothing to export"),
        ([run, "--out", run / "run.json"], 1, "Cannot write"),
    ]:
        assert export(*arguments) == status
        assert message in capsys.readouterr().err
