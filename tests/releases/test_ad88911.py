"""What release 0.1.0 stored and offered at commit ad88911. `ad88911/` was written by it, and is never regenerated."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env import cli
from tests.support.commands import flags, records, resume

RELEASED = Path(__file__).with_name("ad88911")
NEW_FORMULA = "goes on under today's formula"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def test_its_program_runs(cache_dir):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "program.py", cache_dir]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == 0, done.stderr
    refusal, rewards, bonuses, copied = json.loads(done.stdout)
    assert "no_such_setting" in refusal
    assert (rewards, bonuses, copied) == ([0.1, 0.02, 0], 1, "42")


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
