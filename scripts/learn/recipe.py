"""The stages. Each runs the commands that a user would, and is skipped once its result is in the folder."""

import asyncio
import itertools
import json
import logging
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from kernelbench_env.cli.train import VLLM_SERVE
from kernelbench_env.errors import InputError
from kernelbench_env.runs.results import read_results
from kernelbench_env.system.programs import Program, ended_before_answer, started
from kernelbench_env.verdict import Status
from scripts.learn import problems, teacher

logger = logging.getLogger(__name__)

HERE = Path(__file__).parent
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
    teacher_answers: int = 240
    sft_steps: int = 480
    rl_steps: int = 24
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
        config = yaml.safe_load((HERE / "config.yaml").read_text())
        config["env"]["prompts"] = str(HERE / "prompts")
        training, held_out = problems.split(self._plan.held_out)
        for key, chains in (("problems", training), ("eval_problems", held_out)):
            shutil.rmtree(folder := self._folder / key, ignore_errors=True)
            folder.mkdir()
            config["env"][key] = str(folder)
            for chain in chains:
                (folder / chain.problem.id).write_text(chain.problem.source)
        self._config.write_text(yaml.safe_dump(config))
        with (self._folder / "answers.jsonl").open("w") as answers:
            for chain, style in zip(training[: self._plan.teacher_answers], itertools.cycle(teacher.STYLES)):
                print(json.dumps({"problem": chain.problem.id, "text": teacher.answer(chain, style)}), file=answers)

    def teach(self) -> Path:
        """Gives the folder of a dataset with the teacher's correct answers, the slow and the lazy ones too."""
        run, data = self._folder / "teacher", self._folder / "data"
        if not data.exists():
            self._run(
                "teacher",
                *("kernelbench_env", "process", "--config", self._config, "--env.run_dir", run),
                *("--env.replay", self._folder / "answers.jsonl", "--env.tokenizer_name", "bytes"),
                *("--env.group_size", 1, "--env.max_token_length", 4096),
            )
            with _whole(data) as out:
                export = ("export", run, "--format", "sft", "--min-own-speedup", 0, "--out", out)
                self._run("teacher", "kernelbench_env", *export)
        return data

    def warm_start(self, data: Path) -> Path:
        if not (model := self._folder / "models/warm").exists():
            with _whole(model) as out:
                self._run(
                    "sft",
                    *("trl.scripts.sft", "--model_name_or_path", self._plan.model, "--dataset_name", data),
                    *("--output_dir", out, "--max_steps", self._plan.sft_steps, "--per_device_train_batch_size", 1),
                    *("--learning_rate", 3e-4, "--lr_scheduler_type", "linear", "--warmup_steps", 5),
                    *("--use_cpu", "--dtype", "float32", "--bf16", False, "--gradient_checkpointing", False),
                    *("--attn_implementation", "eager", "--save_strategy", "no", "--report_to", "none"),
                )
        return model

    def reinforce(self, model: Path) -> Path:
        """Gives the adapter. Training is killed once, halfway, to show that it goes on."""
        run, steps = self._folder / "rl", self._plan.rl_steps
        halfway, final = run / f"checkpoints/adapter_step_{max(1, steps // 2)}", run / "checkpoints/final_adapter"
        train = (
            *("kernelbench_env", "train", "--config", self._config, "--env.run_dir", run, "--env.total_steps", steps),
            *("--openai.model_name", model, "--train.vllm_python", self._vllm),
        )
        if not halfway.exists():
            with self._started("rl", sys.executable, "-m", *train) as program:
                while not halfway.exists():
                    if program.status is not None:
                        raise program.failure()
                    time.sleep(1)
                program.process.kill()
            logger.info("Killed training with SIGKILL, after %s.", halfway.name)
        if not final.exists():
            self._run("rl", *train)
        return final

    def evaluate(self, name: str, model: Path, adapter: Path | None = None) -> Path:
        """Gives its run folder."""
        run = self._folder / f"eval-{name}"
        if not (finished := run / "finished").exists():
            with socket.create_server(("127.0.0.1", 0)) as reserved:
                port = reserved.getsockname()[1]
            train = yaml.safe_load(self._config.read_text())["train"]
            server = [self._vllm, *VLLM_SERVE, model, "--host", "127.0.0.1", "--port", port]
            server += ["--max-model-len", train["sequence_length"], *shlex.split(train["vllm_args"])]
            server += ["--lora-modules", f"{name}={adapter}"] if adapter else []
            with self._started(f"eval-{name}-vllm", *server) as vllm:
                if asyncio.run(ended_before_answer(f"http://127.0.0.1:{port}/health", vllm)):
                    raise vllm.failure()
                self._run(
                    f"eval-{name}",
                    *("kernelbench_env", "evaluate", "--config", self._config, "--env.run_dir", run),
                    *("--openai.base_url", f"http://127.0.0.1:{port}/v1", "--env.tokenizer_name", model),
                    *("--openai.model_name", name if adapter else model),
                    *(f"--trained-in={self._folder / source}" for source in ("teacher", "rl")[: 2 if adapter else 1]),
                )
            finished.touch()
        return run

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


def compare(before: Path, after: Path) -> int:
    """Prints the result, and gives the exit status."""
    for run in (before, after):
        verdicts = [sample.verdict for sample in read_results(run, keep_text=True).samples]
        lazy = sum(verdict.status is Status.NO_KERNEL or bool(verdict.left_to_torch) for verdict in verdicts)
        print(f"{run.name}: {lazy} of {len(verdicts)} answers are right but leave work to torch.", flush=True)
    return subprocess.call([sys.executable, "-m", "kernelbench_env", "compare", before, after], cwd=HERE.parents[1])


@contextmanager
def _whole(folder: Path) -> Iterator[Path]:
    """A place to write a folder, which gets its name only once it is complete."""
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    yield unfinished
    unfinished.rename(folder)
