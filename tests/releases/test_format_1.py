"""What release 0.1.0 (commit f2e8bf7) stored and offered. `format_1/` was written by it, and is never regenerated."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env import cli
from tests.support.commands import flags, records, resume

RELEASED = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def test_its_program_runs_after_the_changelogs_step(cache_dir):
    program = Path("program.py")
    program.write_text(
        program.read_text().replace("kernelbench_env.sandbox.confinement", "kernelbench_env.confinement")
    )
    done = subprocess.run([sys.executable, "program.py", cache_dir], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refusal, copied, group, batch = json.loads(done.stdout)
    assert "no/such/problem" in refusal
    assert (copied, group, batch) == ("42", [0.02, 0], [pytest.approx(0.1), 0])


@pytest.mark.parametrize(("run", "samples"), [("process", 8), ("evaluate", 4), ("serve", 8)])
def test_its_runs_are_inspected_reported_and_exported(run, samples, capsys):
    assert cli.main(["inspect", run]) == 0
    assert json.loads(capsys.readouterr().out)["ok"]
    assert cli.main(["report", run]) == 0
    assert capsys.readouterr().out == f"{run}/report.html\n"
    assert cli.main(["export", run, "--held-out", "--format", "sft"]) == 0
    stored = records(Path(run, "samples.jsonl"))
    correct = {sample["text"] for sample in stored if sample["verdict"]["status"] == "correct"}
    assert len(stored) == samples
    assert {row["completion"][0]["content"] for row in records(Path(run, "export/sft.jsonl"))} == correct


def test_its_process_run_is_extended(fake_scorer):
    assert resume("process", *flags(total_steps=4)) == 0
    for name in ("samples", "outcomes", "groups"):
        before, after = records(RELEASED / "process" / f"{name}.jsonl"), records(Path("process", f"{name}.jsonl"))
        assert (after[: len(before)], len(after)) == (before, 2 * len(before))


def test_its_runs_keep_the_reward_that_was_the_default(fake_scorer):
    shutil.copy("process/settings.yaml", "as-typed.yaml")
    for steps in (4, 6):
        assert cli.main(["process", "--config", "as-typed.yaml", *flags(total_steps=steps)]) == 0
        assert "reward: speedup" in Path("process/settings.yaml").read_text()
    assert resume("process", *flags(total_steps=8)) == 0
    assert resume("process", *flags(reward="kevin")) == 2
