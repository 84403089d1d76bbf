import hashlib
import json
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from kernelbench_env import cli, scorers
from tests.support.commands import flags
from tests.support.fake_scorer import FakeScorer


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    lines = [json.dumps({"problem": "starter/relu", "text": text}) for text in ("correct 2", "wrong") * 3]
    (folder / "replay.jsonl").write_text("\n".join(lines))
    small = {"problems": "starter/relu", "group_size": 2, "total_steps": 3, "tokenizer_name": "bytes"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorers, "open_scorer", lambda settings: FakeScorer())
        assert cli.main(["process", *flags(**small, replay=folder / "replay.jsonl", run_dir=folder / "run")]) == 0
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def inspect(run, capsys):
    def call(checkpoint=None):
        capsys.readouterr()
        status = cli.main(["inspect", str(run), *(["--checkpoint", str(checkpoint)] if checkpoint else [])])
        found = json.loads(capsys.readouterr().out)
        assert status == (0 if found["ok"] else 1) and found["ok"] == (not found["damage"])
        return found

    return call


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    one, two = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    save_file({"a": torch.ones(64, dtype=torch.bfloat16), "count": torch.tensor(3)}, folder / one)
    save_file({"b": torch.ones(8).to(torch.float8_e4m3fn), "empty": torch.ones(0)}, folder / two)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": one, "b": two}}))
    torch.save({"moment": torch.ones(4096)}, folder / "optimizer.pt")
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.save(
            {"model": {"w": torch.ones(4096), "scale": torch.tensor(2.0)}, "step": 7}, checkpoint_id=folder / "dcp"
        )
    return folder


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def flip_a_weight(data):
    return data.replace(b"\x00\x00\x80\x3f" * 4, b"\x00\x00\x80\x3e" * 4, 1)


def test_a_whole_run(inspect):
    found = inspect()
    assert found["ok"] and found["resumable"] and not found["unfinished_writes"]
    assert found["records"] == {"samples.jsonl": 6, "outcomes.jsonl": 3, "groups.jsonl": 3, "evaluations.jsonl": 0}
    assert found["progress"]["statuses"] == {"correct": 3, "wrong": 3}
    assert found["progress"]["groups_kept"] == 3


def test_what_a_kill_leaves_is_not_damage_and_is_left_alone(inspect, run):
    edit(run / "samples.jsonl", lambda data: data + b'{"format": 1, "ro')
    before = {path: path.read_bytes() for path in run.iterdir()}
    found = inspect()
    assert found["ok"] and found["unfinished_writes"] == ["samples.jsonl"]
    assert {path: path.read_bytes() for path in run.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("samples.jsonl", lambda data: data.replace(b"\n", b"\n\0\0", 1), "samples.jsonl, line 2"),
        ("samples.jsonl", lambda data: data.partition(b"\n")[2], "lacks 1 of the samples"),
        ("samples.jsonl", lambda data: data * 2, "repeats 6"),
        ("groups.jsonl", lambda data: data.replace(b'"masks":[[-100,', b'"masks":[[', 1), "do not line up"),
        ("groups.jsonl", lambda data: b"", "groups.jsonl has 0 groups"),
        ("run.json", lambda data: data[:20], "run.json is damaged"),
        ("settings.yaml", lambda data: b"[", "settings.yaml is damaged"),
    ],
)
def test_damaged_records(inspect, run, name, change, message):
    edit(run / name, change)
    [damage] = inspect()["damage"]
    assert message in damage


def test_a_whole_checkpoint(inspect, checkpoint):
    found = inspect(checkpoint)
    assert found["damage"] == []
    files = found["checkpoint"]["files"]
    assert len(files) == 4 and files["model-00001-of-00002.safetensors"]["tensors"] == 2
    for name, facts in files.items():
        assert facts["sha256"] == hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()
    assert inspect(checkpoint / "model-00001-of-00002.safetensors")["ok"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model-00001-of-00002.safetensors", lambda data: data[:-1], "not a complete safetensors file"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-1] + b"\x7f", "NaN or infinity in 1"),
        ("model-00002-of-00002.safetensors", None, "00002-of-00002.safetensors is missing"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"b"', b'"c"'), "lacks 1 of the tensors"),
        ("model.safetensors.index.json", lambda data: b"[]", "no readable weight_map"),
        ("optimizer.pt", lambda data: data[:9000], "cut short or corrupt"),
        ("optimizer.pt", lambda data: b"", "cut short or corrupt"),
        ("dcp/__0_0.distcp", lambda data: data[:-1], "is cut short"),
        ("dcp/__0_0.distcp", flip_a_weight, "holds model.w, which is cut short or corrupt"),
        ("dcp/__0_0.distcp", lambda data: bytes(len(data)), "corrupt"),
        ("dcp/__0_0.distcp", None, "distcp is missing"),
        ("dcp/.metadata", None, "the save did not finish"),
        ("dcp/.metadata", lambda data: data[:-30], "not readable"),
        ("dcp/.metadata", lambda data: b"Nr\xff\xff\xff\x7f.", "not readable"),
        ("dcp/.metadata", lambda data: data.replace(b"__0_0.distcp", b"../_0.distcp"), "outside the checkpoint"),
    ],
)
def test_damaged_checkpoints(inspect, checkpoint, name, change, message):
    edit(checkpoint / name, change) if change else (checkpoint / name).unlink()
    [damage] = inspect(checkpoint)["damage"]
    assert message in damage


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_weights_must_be_finite(inspect, tmp_path, value):
    save_file({"w": torch.tensor([1, value], dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    assert "first in w" in inspect(tmp_path / "model.safetensors")["damage"][0]


def test_a_piece_that_no_shard_holds(inspect, checkpoint):
    metadata = dcp.FileSystemReader(checkpoint / "dcp").read_metadata()
    metadata.storage_data = {index: at for index, at in metadata.storage_data.items() if index.fqn != "model.w"}
    (checkpoint / "dcp/.metadata").write_bytes(pickle.dumps(metadata))
    assert "first of model.w" in inspect(checkpoint)["damage"][0]


def test_metadata_is_never_run(inspect, checkpoint, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (checkpoint / "dcp/.metadata").write_bytes(pickle.dumps(Touches()))
    assert not inspect(checkpoint)["ok"]
    assert not (tmp_path / "ran").exists()


def test_mistakes_are_named(inspect, run, tmp_path, capsys):
    assert "holds no weights" in inspect(run)["damage"][0]
    assert cli.main(["inspect", str(tmp_path / "none")]) == 2
    assert "not a run folder" in capsys.readouterr().err
    assert cli.main(["inspect", str(run), "--checkpoint", str(tmp_path / "none")]) == 2
    assert "does not exist" in capsys.readouterr().err
