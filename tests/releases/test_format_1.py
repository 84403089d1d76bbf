"""What release 0.1.0 (commit f2e8bf7) stored and offered. `format_1/` was written by it, and is never regenerated."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env import cli
from tests.support.commands import flags, records

RELEASED = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def resume(command, *arguments):
    return cli.main([command, "--config", f"{command}/settings.yaml", *arguments])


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


def test_its_finished_evaluation_gives_the_same_figures_without_scoring(fake_scorer):
    stored = json.loads(Path("evaluate/run.json").read_text())["device"]
    fake_scorer.device = fake_scorer.device.model_validate(stored)
    assert resume("evaluate") == 0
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
