"""The stages. Each runs the commands that a user would, and is skipped once its result is in the folder."""

import asyncio
import json
import logging
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from kernelbench_env.errors import InputError
from kernelbench_env.programs import Program, ended_before_answer, started
from kernelbench_env.runs.records import Evaluation
from kernelbench_env.runs.state import read_records
from scripts.learn import problems, teacher

logger = logging.getLogger(__name__)

HERE = Path(__file__).parent
ARMS = {"rl": "kernelbench_env", "control": "scripts.learn.control"}
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or a second process spins while it waits for the first
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**30),  # reusing the memory of large tensors saves the trainer a sixth of its time
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}


class Plan(NamedTuple):
    """All that is chosen before a run, so that no result can decide where it stops."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    teacher_answers: int = 160
    sft_steps: int = 160
    rl_steps: int = 24
    leg_steps: int = 12
    held_out: int = 100


class Recipe:
    def __init__(self, folder: Path, plan: Plan, vllm_python: str) -> None:
        if not (found := shutil.which(vllm_python)):
            raise InputError(f"--vllm-python: {vllm_python} is not a program. docs/training.md shows how to get one.")
        self._folder, self._plan, self._vllm = folder, plan, folder / "vllm-python"
        self._config = folder / "config.yaml"
        folder.mkdir(parents=True, exist_ok=True)
        # vLLM takes a whole core however few requests it has. Made to wait for the others, it gathers large batches.
        self._vllm.write_text(f'#!/bin/sh\nexec chrt --idle 0 {shlex.quote(os.path.abspath(found))} "$@"\n')
        self._vllm.chmod(0o755)
        if not (saved := folder / "plan.json").exists():
            self._choose_problems()
            saved.write_text(json.dumps(plan._asdict()))
        if json.loads(saved.read_text()) != plan._asdict():
            raise InputError(f"{folder} was started with another plan: {saved.read_text()}. Choose another folder.")

    def _choose_problems(self) -> None:
        config, training = yaml.safe_load((HERE / "config.yaml").read_text()), problems.training()
        config["env"] |= {
            "prompts": str(HERE / "prompts"),
            "problems": ",".join(problem.id for problem in training),
            "eval_problems": ",".join(problem.id for problem in problems.held_out(self._plan.held_out)),
        }
        self._config.write_text(yaml.safe_dump(config))
        lines = (json.dumps({"problem": problem.id, "text": teacher.answer(problem)}) + "\n" for problem in training)
        (self._folder / "answers.jsonl").write_text("".join(lines))

    def teach(self) -> Path:
        """Gives the folder of a dataset with the teacher's correct answers."""
        run, data = self._folder / "teacher", self._folder / "data"
        if not data.exists():
            self._run(
                "teacher",
                *("kernelbench_env", "process", "--config", self._config, "--env.run_dir", run),
                *("--env.replay", self._folder / "answers.jsonl", "--env.tokenizer_name", "bytes"),
                *("--env.group_size", 1, "--env.max_token_length", 4096, "--env.seed", -1),
                *("--env.total_steps", self._plan.teacher_answers),
            )
            with _whole(data) as out:
                self._run("teacher", "kernelbench_env", "export", run, "--format", "sft", "--out", out)
        return data

    def warm_start(self, data: Path) -> Path:
        if not (model := self._folder / "models/warm").exists():
            with _whole(model) as out:
                self._run(
                    "sft",
                    *("trl.scripts.sft", "--model_name_or_path", self._plan.model, "--dataset_name", data),
                    *("--output_dir", out, "--max_steps", self._plan.sft_steps, "--per_device_train_batch_size", 1),
                    *("--learning_rate", 3e-4, "--lr_scheduler_type", "constant_with_warmup", "--warmup_steps", 5),
                    *("--use_cpu", "--dtype", "float32", "--bf16", True, "--gradient_checkpointing", False),
                    *("--attn_implementation", "eager", "--save_strategy", "no", "--report_to", "none"),
                )
        return model

    def reinforce(self, arm: str, model: Path) -> tuple[Path, Path]:
        """Gives a model and its last adapter.

        Each leg merges the adapter before it and starts a new one, since an adapter's steps grow with its weights until
        they undo what it has learned. The trainer cannot resume, so a stop ends a leg too.
        """
        done = 0
        while True:
            leg = self._folder / f"{arm}-from-{done}"
            if not (adapters := _adapters(leg)):
                shutil.rmtree(leg / "checkpoints", ignore_errors=True)
                self._run(
                    arm,
                    *(ARMS[arm], "train", "--config", self._config, "--env.run_dir", leg, "--env.seed", done),
                    *("--openai.model_name", model, "--train.vllm_python", self._vllm),
                    *("--env.total_steps", min(self._plan.leg_steps, self._plan.rl_steps - done)),
                )
                adapters = _adapters(leg)
            done += (steps := max(adapters))
            if done >= self._plan.rl_steps:
                return model, adapters[steps]
            model = _merged(model, adapters[steps], self._folder / f"models/{arm}-{done}")

    def evaluate(self, name: str, model: Path, adapter: Path | None = None) -> Evaluation:
        run = self._folder / f"eval-{name}"
        if not (finished := run / "finished").exists():
            with socket.create_server(("127.0.0.1", 0)) as reserved:
                port = reserved.getsockname()[1]
            train = yaml.safe_load(self._config.read_text())["train"]
            server = [self._vllm, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--port", port]
            server += ["--model", model, "--max-model-len", train["sequence_length"], *shlex.split(train["vllm_args"])]
            server += ["--lora-modules", f"{name}={adapter}"] if adapter else []
            with self._started(f"eval-{name}-vllm", *server) as vllm:
                if asyncio.run(ended_before_answer(f"http://127.0.0.1:{port}/health", vllm)):
                    raise vllm.failure()
                self._run(
                    f"eval-{name}",
                    *("kernelbench_env", "evaluate", "--config", self._config, "--env.run_dir", run),
                    *("--openai.base_url", f"http://127.0.0.1:{port}/v1", "--env.tokenizer_name", model),
                    *("--openai.model_name", name if adapter else model),
                    *(f"--trained-in={source}" for source in self._trained_in(name)),
                )
            finished.touch()
        return [evaluation for evaluation, _ in read_records(run / "evaluations.jsonl", Evaluation)][-1]

    def _trained_in(self, name: str) -> list[Path]:
        return [self._folder / "teacher", *self._folder.glob(f"{name}-from-*/")]

    def _run(self, name: str, module: str, *arguments: object) -> None:
        with self._started(name, sys.executable, "-m", module, *arguments) as program:
            if program.process.wait():
                raise program.failure()

    @contextmanager
    def _started(self, name: str, *command: object) -> Iterator[Program]:
        log = self._folder / f"{name}.log"
        logger.info("Running %s. Its command and output are in %s", name, log)
        threads = {} if name == "sft" else {"OMP_NUM_THREADS": "1"}  # every other stage shares the cores with a scorer
        variables = _VARIABLES | threads | dict(os.environ)
        with started(name, list(map(str, command)), variables, folder=str(HERE.parents[1]), log=log) as program:
            yield program


def _adapters(leg: Path) -> dict[int, Path]:
    """By step. The configuration is saved after the weights, so an adapter that has one is whole."""
    folders = (file.parent for file in leg.glob("checkpoints/adapter_step_*/adapter_config.json"))
    return {int(folder.name.rpartition("_")[2]): folder for folder in folders}


def _merged(model: Path, adapter: Path, merged: Path) -> Path:
    if not merged.exists():
        from peft import PeftModel
        from transformers import AutoModelForCausalLM, AutoTokenizer

        base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")  # bfloat16 would round small updates away
        with _whole(merged) as out:
            PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)
            AutoTokenizer.from_pretrained(model).save_pretrained(out)
    return merged


@contextmanager
def _whole(folder: Path) -> Iterator[Path]:
    """A place to write a folder, which gets its name only once it is complete."""
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    yield unfinished
    unfinished.rename(folder)
