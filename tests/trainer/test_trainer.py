"""The trainer's batches, checkpoints and memory."""

import os
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen3Config

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.rollout.bundled_trainer import BundledTrainer
from kernelbench_env.trainer import __main__ as loop
from kernelbench_env.trainer.batches import Batches
from kernelbench_env.trainer.checkpoints import Checkpoints
from kernelbench_env.trainer.memory import require_room
from kernelbench_env.trainer.options import parse
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.usefixtures("one_thread")


def options(model="m", folder="checkpoints", more=""):
    fixed = "--atropos-url unused --vllm-port 0 --device cpu --seed 0 --training-steps 4 --samples-per-step 2"
    return parse(f"{fixed} --seq-len 64 --lora-r 4 --lr 0.01 --model-name {model} --save-path {folder} {more}".split())


def group(number):
    tokens = [[1, number, 20], [1, 30, number]]
    masks, logprobs = [[-100, *row[1:]] for row in tokens], [[1.0, -6, -6]] * 2
    rest = {"scores": [1, 0], "overrides": None, "generation_params": None}
    return {"tokens": tokens, "masks": masks, "inference_logprobs": logprobs, **rest}


@pytest.mark.slow
def test_batches_come_oldest_first(api):
    batches, taken = Batches(options(more=f"--atropos-url {api.url}"), step=7), []
    for arriving, count in (([2, 3, 4], 2), ([5, 6], 3)):
        api.call("/scored_data_list", [group(number) for number in arriving])
        taken += [batches.take()[0]["tokens"][0][1] for _ in range(count)]
    assert taken == [2, 3, 4, 5, 6]


def test_batches_that_wait_in_the_trainer_count_as_queued():
    trainer = BundledTrainer(Checkpoints(options()), steps=9, step=5)
    assert trainer.corrected({"current_step": 8, "queue_size": 1}, 4) == {"current_step": 5, "queue_size": 9}
    assert trainer.corrected({"current_step": 5, "queue_size": 1}, 4) == {"current_step": 5, "queue_size": 1}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains on batches that depend only on the step. Gives the steps that vLLM was sent."""
    model, sent = write_tiny_model(tmp_path / "model"), []

    def batches(options, step):
        return SimpleNamespace(take=([group(n)] for n in range(step + 2, 99)).__next__)

    monkeypatch.setattr(loop, "Batches", batches)
    monkeypatch.setattr(loop, "_send_to_vllm", lambda options, step, folder: sent.append(step))

    def run(name, more=""):
        sent.clear()
        loop.train(options(model, tmp_path / name, more))
        return sent

    return run


def test_a_run_that_is_stopped_and_extended_ends_with_the_same_weights(train, tmp_path, monkeypatch):
    train("whole")
    assert train("parts", "--training-steps 2") == [1, 2]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda file: 1 / 0)  # in the middle of saving step 3
        train("parts")
    assert train("parts") == [2, 3, 4]

    names = ("whole/final_adapter", "parts/final_adapter", "parts/adapter_step_3")
    whole, parts, earlier = (load_file(tmp_path / name / "adapter_model.safetensors") for name in names)
    assert all(torch.equal(whole[name], parts[name]) and not torch.equal(whole[name], earlier[name]) for name in whole)
    assert [file.parent.name for file in tmp_path.glob("parts/*/optimizer.pt")] == ["adapter_step_4"]


def test_another_adapter_cannot_go_on_from_a_checkpoint(train):
    train("run", "--training-steps 1")
    with pytest.raises(InputError, match="trained with lora-r 4, not 8"):
        train("run", "--lora-r 8")


def test_what_cannot_fit_the_card_is_refused_without_loading_weights(tmp_path):
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    Qwen3Config(**sizes, tie_word_embeddings=True).save_pretrained(tmp_path)  # Qwen3-4B
    require_room(options(tmp_path, more="--seq-len 16384"), 8192, free_bytes=22 << 30)
    require_room(options(tmp_path, more="--seq-len 4096"), 2048, free_bytes=16 << 30)
    with pytest.raises(HostError, match=r"7.5 for weights.* has 16.0 GiB. Lower --train.sequence_length"):
        require_room(options(tmp_path, more="--seq-len 16384"), 8192, free_bytes=16 << 30)
    with pytest.raises(InputError, match="no_proj"):
        require_room(options(tmp_path, more="--lora-target-modules no_proj"), 8192, free_bytes=80 << 30)
