"""What release 0.1.0 stored and offered at commit ad88911. `ad88911/` was written by it, and is never regenerated."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env import cli
from kernelbench_env.runs.records import Evaluation, Outcome, Sample
from kernelbench_env.runs.state import read_records
from tests.support.commands import flags, records

RELEASED = Path(__file__).with_name("ad88911")
NEW_FORMULA = "goes on under today's formula"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def resume(command, *arguments):
    return cli.main([command, "--config", f"{command}/settings.yaml", *arguments])


def holds(read, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def test_its_program_runs(cache_dir):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "program.py", cache_dir]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == 0, done.stderr
    refusal, rewards, bonuses, copied = json.loads(done.stdout)
    assert "no_such_setting" in refusal
    assert (rewards, bonuses, copied) == ([0.1, 0.02, 0], 1, "42")


@pytest.mark.parametrize("release", ["format_1", "ad88911"])
@pytest.mark.parametrize(("name", "model"), [("samples", Sample), ("outcomes", Outcome), ("evaluations", Evaluation)])
def test_no_stored_field_is_lost_or_changed(release, name, model):
    paths = list(RELEASED.with_name(release).glob(f"*/{name}.jsonl"))
    read = [record.model_dump(mode="json") for path in paths for record, _ in read_records(path, model)]
    assert read and holds(read, [record for path in paths for record in records(path)])


@pytest.mark.parametrize("run", ["process", "evaluate", "serve"])
def test_its_runs_are_inspected_reported_and_exported(run, capsys):
    assert cli.main(["inspect", run]) == 0
    assert json.loads(capsys.readouterr().out)["ok"]
    assert cli.main(["report", run]) == 0
    assert cli.main(["export", run, "--held-out", "--format", "sft", "--min-own-speedup", "0"]) == 0
    stored = records(Path(run, "samples.jsonl"))
    correct = {(sample["text"], sample["reward"]) for sample in stored if sample["verdict"]["status"] == "correct"}
    exported = records(Path(run, "export/sft.jsonl"))
    assert {(row["completion"][0]["content"], row["reward"]) for row in exported} == correct


def test_its_process_run_goes_on_under_the_new_formula_and_says_so_once(fake_scorer, server, capsys):
    elsewhere = flags("openai", base_url=server("correct 0.01", "wrong").url)
    assert resume("process", *elsewhere, *flags(total_steps=4)) == 0
    assert NEW_FORMULA in capsys.readouterr().err
    for name in ("samples", "outcomes", "groups"):
        before, after = records(RELEASED / "process" / f"{name}.jsonl"), records(Path("process", f"{name}.jsonl"))
        assert after[: len(before)] == before and len(after) > len(before)
    new = records(Path("process/samples.jsonl"))[8:]
    assert {round(sample["reward"], 3) for sample in new} == {0.129, 0.1}
    assert resume("process", *elsewhere, *flags(total_steps=6)) == 0
    assert NEW_FORMULA not in capsys.readouterr().err


def test_its_finished_evaluation_gives_the_same_figures_without_scoring(fake_scorer, server):
    fake_scorer.device = fake_scorer.device.model_validate(json.loads(Path("evaluate/run.json").read_text())["device"])
    assert resume("evaluate", *flags("openai", base_url=server().url)) == 0
    [before], after = records(RELEASED / "evaluate/evaluations.jsonl"), records(Path("evaluate/evaluations.jsonl"))[-1]
    assert before["metrics"].items() <= after["metrics"].items()
    assert fake_scorer.most_at_once == 0


def test_its_serve_run_goes_on(fake_scorer, api, server):
    api.register(batch_size=4, num_steps=1)
    elsewhere = [*flags(rollout_server_url=api.url), *flags("openai", base_url=server("correct 2", "wrong").url)]
    assert resume("serve", *elsewhere, *flags(max_batches_offpolicy=3)) == 0
    assert [outcome["draw"] for outcome in records(Path("serve/outcomes.jsonl"))][:3] == [0, 1, 2]


def test_its_samples_are_replayed(fake_scorer):
    assert cli.main(["process", *flags(replay="serve", problems="starter/relu", group_size=4, run_dir="again")]) == 0
    texts = [sorted(sample["text"] for sample in records(Path(run, "samples.jsonl"))) for run in ("serve", "again")]
    assert texts[0] == texts[1]
