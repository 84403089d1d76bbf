"""The manual's training recipes, as written but small. `integrations/test_verl_installed.py` has verl's command."""

import functools
import importlib

import pytest
from datasets import load_dataset

from kernelbench_env import cli
from kernelbench_env.problems import load_problem
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import DeviceInfo
from tests.support.manual import blocks, commands
from tests.support.recorded import sample, write_run
from tests.support.tiny_model import write_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize("page", ["training", "other-trainers"])
def test_our_own_commands_parse(page, monkeypatch):
    async def accept(args, config):
        return 0

    lines = commands(page, "kernelbench-env ")
    for _, name, *arguments in lines:
        monkeypatch.setattr(importlib.import_module(f"kernelbench_env.cli.{name}"), "run", accept)
        assert cli.main([name, *arguments]) == 0
    assert lines


def test_the_warm_start_learns_the_whole_of_an_exported_answer_to_a_cuda_prompt(tmp_path, monkeypatch):
    import trl
    from trl.scripts import sft

    gpu = DeviceInfo(kind="cuda", name="H100", language="cuda", capability="9.0", memory_bytes=80 << 30)
    messages = Prompts(EnvSettings(), gpu, None, None).messages(load_problem("starter/relu"))
    taught = sample(2.0, {"own_speedup": 2, "own_share": 1}, messages=messages)
    write_run(tmp_path / "runs/teacher", [taught])
    [export], [command] = commands("training", "kernelbench-env export"), commands("training", "trl sft")
    assert cli.main(export[1:]) == 0

    trainers, real = [], trl.SFTTrainer
    monkeypatch.setattr(trl, "SFTTrainer", lambda **given: trainers.append(real(**given)) or trainers[0])
    small = ["--model_name_or_path", str(write_tiny_model(tmp_path / "model")), "--use_cpu", "--bf16", "false"]
    sft.main(*sft.make_parser().parse_args_and_config([*command[2:], *small, "--max_steps", "1"]))

    [trainer] = trainers
    [labels] = next(iter(trainer.get_train_dataloader()))["labels"]
    assert len(labels) > 1024 and taught.text in trainer.processing_class.decode(labels[labels >= 0])
    assert (tmp_path / "warm/model.safetensors").is_file() and (tmp_path / "warm/tokenizer.json").is_file()


def run_small(code, **replacements):
    for large, small in ({'problems="1,2"': 'problems="starter"'} | replacements).items():
        assert large in code
        code = code.replace(large, small)
    exec(code, {})


@pytest.mark.usefixtures("fake_scorer")
def test_trls_script_takes_a_step_with_an_adapter(tmp_path, monkeypatch):
    import trl

    (tmp_path / "task.jinja").write_text("Do {{ problem.name }}.")
    (tmp_path / "system.jinja").write_text("")
    monkeypatch.setattr(trl, "GRPOConfig", functools.partial(trl.GRPOConfig, use_cpu=True, max_steps=1))
    [script] = blocks("other-trainers", "GRPOTrainer(")
    model = write_tiny_model(tmp_path / "model")
    run_small(script, **{"Qwen/Qwen3-8B": str(model), "8192": "4", "scorer=": 'prompts=".", scorer='})
    assert (tmp_path / "out/checkpoint-1/adapter_model.safetensors").is_file()


@pytest.mark.usefixtures("fake_scorer")
def test_verls_data_is_written():
    [script] = blocks("other-trainers", "to_parquet")
    run_small(script)
    data = load_dataset("parquet", data_files={name: f"{name}.parquet" for name in ("train", "test")})
    assert len(data["train"]) > len(data["test"]) > 0
