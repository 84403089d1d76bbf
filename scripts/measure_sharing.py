"""A kernel's speedup on an idle GPU, between TRL's steps on that GPU, and beside a burst of other work.

The model has random weights and writes no kernels, so its completions are replaced by the bundled Triton examples.
"""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from in_process import emit
from transformers import LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

from kernelbench_env import BlockingGrader
from kernelbench_env.config import ScoringSettings
from kernelbench_env.examples import example_answers
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.integrations.trl import make_dataset, make_reward
from kernelbench_env.problems import load_problem

PROBLEM = "starter/residual_rms_norm"
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
STEPS, BURST_SECONDS = 3, 4
_copies = itertools.count()


def answers(language: str) -> list[str]:
    """Good, slow, wrong and broken. The comment keeps the scorer from answering from memory."""
    mark = f"# {next(_copies)}\nclass ModelNew"
    return [answer.replace("class ModelNew", mark) for answer in example_answers(language)[PROBLEM]]


def train(grader: BlockingGrader, language: str, folder: str) -> None:
    tokenizer, real_reward = byte_tokenizer(), make_reward(grader)
    tokenizer.pad_token = tokenizer.eos_token

    def reward(problem: list[str], **_: Any) -> list[float | None]:
        rewards = real_reward(answers(language), problem)
        emit(rewards=rewards)
        return rewards

    shape = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 8, "max_steps": STEPS}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    arguments = GRPOConfig(folder, use_cpu=language == "cpp", **shape, **quiet)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **SIZES))
    GRPOTrainer(model, reward, arguments, train_dataset=make_dataset(grader), processing_class=tokenizer).train()


def burst() -> None:
    matrix, end = torch.randn(4096, 4096, device="cuda"), time.monotonic() + BURST_SECONDS
    while time.monotonic() < end:
        (matrix @ matrix)[0, 0].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-dir", type=Path, default=ScoringSettings().cache_dir)
    parser.add_argument("--devices", default="auto")
    arguments = parser.parse_args()
    language = "cpp" if arguments.devices == "cpu" else "triton"
    speedups: dict[str, list[float]] = {"idle": [], "training": [], "burst": []}

    class Recording(BlockingGrader):
        def grade_groups(self, groups: Any) -> Any:
            grades = super().grade_groups(groups)
            good = grades[0][0].verdict
            emit(phase=phase, speedup=good.speedup, stage_seconds=good.stage_seconds)
            speedups[phase].append(good.speedup or 0.0)
            return grades

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.jinja").write_text("Speed up {{ problem.name }}.")
        problem, rows = str(Path(folder, "large.py")), 1024 if language == "cpp" else 65536
        Path(problem).write_text(load_problem(PROBLEM).source.replace("rows = 1024", f"rows = {rows}"))
        settings = {"problems": problem, "eval_fraction": 0, "language": language, "prompts": folder}
        with Recording(**settings, **vars(arguments)) as grader:
            phase = "idle"
            for _ in range(STEPS):
                grader.grade_groups([(problem, answers(language)[:1], None)])
            phase = "training"
            train(grader, language, folder)
            phase = "burst"
            if language != "cpp":
                threading.Thread(target=burst).start()
                grader.grade_groups([(problem, answers(language)[:1], None)])
    idle = statistics.median(speedups["idle"])
    print({phase: [f"{speedup / idle - 1:+.2%}" for speedup in found] for phase, found in speedups.items()})


if __name__ == "__main__":
    main()
