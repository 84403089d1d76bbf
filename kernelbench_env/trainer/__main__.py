"""The training loop. A step is saved before vLLM hears of it, so no sample comes from weights that a stop can lose."""

import logging
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import httpx
import peft
import torch
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer

from kernelbench_env.errors import HostError, KernelBenchEnvError
from kernelbench_env.trainer.batches import Batches
from kernelbench_env.trainer.checkpoints import OPTIMIZER, Checkpoints
from kernelbench_env.trainer.memory import lora_config
from kernelbench_env.trainer.objective import add_gradients
from kernelbench_env.trainer.options import parse

logger = logging.getLogger("kernelbench_env.trainer")

_MAX_GRADIENT_NORM = 1.0


def train(options: Namespace) -> None:
    checkpoints = Checkpoints(options)
    done = checkpoints.last_step()
    model, optimizer = _load(options, checkpoints.path(done) if done else None)
    if done:
        logger.info("Going on from step %d.", done)
        _send_to_vllm(options, done, checkpoints.path(done))
    batches = Batches(options, done)
    for step in range(done + 1, options.training_steps + 1):
        figures = _take_step(model, optimizer, batches.take(), step, options)
        with checkpoints.saving(step, figures) as folder:
            model.save_pretrained(folder, save_embedding_layers=False)  # or peft asks the Hub whether they changed
            torch.save(optimizer.state_dict(), folder / OPTIMIZER)
        _send_to_vllm(options, step, checkpoints.path(step))
        logger.info("Step %d/%d: %s", step, options.training_steps, figures)
    checkpoints.finish(options.training_steps)


def _load(options: Namespace, saved: Path | None) -> tuple[Any, torch.optim.Optimizer]:
    on_gpu = options.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32  # many CPUs only emulate bfloat16
    base = AutoModelForCausalLM.from_pretrained(options.model_name, dtype=dtype, device_map=options.device)
    if on_gpu:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(options.seed)
    if saved:
        model = peft.PeftModel.from_pretrained(base, saved, is_trainable=True)
    else:
        model = peft.get_peft_model(base, lora_config(options))
    for (
        module
    ) in model.modules():  # checkpointing needs this mode, and dropout, which the sampler lacks, must not see it
        module.training = isinstance(module, GradientCheckpointingLayer)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # A mean over a batch's tokens gives gradients near the usual eps of 1e-8, which would shrink the steps.
    optimizer = torch.optim.AdamW(trained, eps=1e-15, weight_decay=0)
    if saved:
        optimizer.load_state_dict(torch.load(saved / OPTIMIZER, map_location="cpu", weights_only=True))
    return model, optimizer


def _take_step(
    model: Any, optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], step: int, options: Namespace
) -> dict[str, float]:
    began = time.monotonic()
    [group] = optimizer.param_groups
    group["lr"] = options.lr * min(1, step / max(1, options.warmup_steps))
    figures = add_gradients(model, groups, options.clip_eps)
    norm = torch.nn.utils.clip_grad_norm_(group["params"], _MAX_GRADIENT_NORM, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    return figures | {"gradient_norm": norm.item(), "seconds": time.monotonic() - began}


def _send_to_vllm(options: Namespace, step: int, folder: Path) -> None:
    """Under a new name each time, so that requests to an older adapter end with the weights that they began with."""
    adapter = {"lora_name": f"step_{step}", "lora_path": str(folder)}
    url = f"http://127.0.0.1:{options.vllm_port}/v1/load_lora_adapter"
    if (reply := httpx.post(url, json=adapter, trust_env=False, timeout=None)).is_error:
        raise HostError(f"vLLM did not load {folder}: {reply.text}")


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)
    try:
        train(parse(sys.argv[1:]))
    except KernelBenchEnvError as error:
        sys.exit(f"error: {error}")
