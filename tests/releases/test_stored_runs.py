"""What holds for the stored runs of every release."""

import json
import shutil
from pathlib import Path

import pytest

from kernelbench_env import cli
from kernelbench_env.runs.records import Evaluation, Outcome, Sample
from kernelbench_env.runs.state import read_records
from tests.support.commands import flags, records, resume


@pytest.fixture(autouse=True, params=["format_1", "ad88911"])
def release(request, tmp_path, monkeypatch):
    """The test runs in a copy of this folder."""
    folder = Path(__file__).with_name(request.param)
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    return folder


def holds(read, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize(("name", "model"), [("samples", Sample), ("outcomes", Outcome), ("evaluations", Evaluation)])
def test_no_stored_field_is_lost_or_changed(release, name, model):
    paths = list(release.glob(f"*/{name}.jsonl"))
    read = [record.model_dump(mode="json") for path in paths for record, _ in read_records(path, model)]
    assert read and holds(read, [record for path in paths for record in records(path)])


def test_its_finished_evaluation_gives_the_same_figures_without_scoring(release, fake_scorer, server):
    fake_scorer.device = fake_scorer.device.model_validate(json.loads(Path("evaluate/run.json").read_text())["device"])
    replayed = "replay: null" not in Path("evaluate/settings.yaml").read_text()
    assert resume("evaluate", *([] if replayed else flags("openai", base_url=server().url))) == 0
    [before], after = records(release / "evaluate/evaluations.jsonl"), records(Path("evaluate/evaluations.jsonl"))[-1]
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
