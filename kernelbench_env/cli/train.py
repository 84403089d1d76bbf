"""`train`: start vLLM, the Atropos API, the environment and the trainer, and stop them together."""

import asyncio
import importlib.util
import logging
import os
import re
import shutil
import socket
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from kernelbench_env.cli.serve import make_environment
from kernelbench_env.cli.terminal import logging_to
from kernelbench_env.engine.devices import BUSY_BYTES, Gpu, visible_gpus
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.languages import needed_device
from kernelbench_env.runs.folder import RunFolder
from kernelbench_env.scorers.service.access import is_loopback
from kernelbench_env.settings import Config
from kernelbench_env.settings.inference import DEFAULT_MODEL
from kernelbench_env.system import extras
from kernelbench_env.system.programs import Program, atropos_api, ended_before_answer, first_to_end, on_gpus, started
from kernelbench_env.trainer.checkpoints import Checkpoints
from kernelbench_env.trainer.memory import require_room
from kernelbench_env.trainer.options import parse

if TYPE_CHECKING:
    from kernelbench_env.rollout.bundled_trainer import BundledTrainer

logger = logging.getLogger(__name__)

TESTED_VLLM = "0.32.0"
DEFAULT_STEPS = 200
_GROUPS_PER_BATCH = 4
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
_SHARED_GPU_MEMORY = 0.45
_SILENT_SECONDS = 600.0
# What `vllm serve` runs. That command itself fails in the CPU build, whose package has another name.
VLLM_SERVE = ("-m", "vllm.entrypoints.launchers.api_server.entry", "--model")
TRAINER = (sys.executable, "-m", "kernelbench_env.trainer")


@dataclass(frozen=True)
class Shares:
    """Numbers of visible GPUs. With none, vLLM and the trainer run on the CPU."""

    sampling: list[int]
    training: list[int]
    scoring: str
    """The `devices` setting."""


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.rollout.bundled_trainer import BundledTrainer
    from kernelbench_env.rollout.startup import check_prompts, check_tools, checked_problems

    extras.require("train")
    python = _vllm_python(config)
    visible = visible_gpus()
    shares = share_gpus(config, visible)
    config = _settled(config, shares)
    check_prompts(config.env, checked_problems(config, "serve"), _scores_on_a_gpu(config))
    check_tools(config)
    with RunFolder(config, "serve") as folder:  # a folder that `serve` would refuse is refused before vLLM loads
        config.env.run_dir, logs = folder.path, folder.path / "logs"
    flags = trainer_flags(config, shares, folder.path / "checkpoints")
    options = parse(flags)
    checkpoints, steps = Checkpoints(options), config.env.total_steps
    done = checkpoints.last_step()
    if done and not folder.earlier:
        raise InputError(f"{options.save_path} holds another run's adapters. Choose another --save-path.")
    if done > steps:
        raise InputError(f"{folder.path} has had {done} steps, and env.total_steps is {steps}. Raise it to go on.")
    if shares.training and (card := visible[shares.training[0]]).total_bytes:
        free = card.total_bytes * (1 - _vllm_share(config, shares)) - card.used_bytes
        require_room(options, config.env.tokens_per_turn, free)
    logs.mkdir(parents=True, exist_ok=True)

    with logging_to(logs / "serve.log"), ExitStack() as stack:

        def start(name: str, log: str, arguments: list[str], variables: dict[str, str]) -> Program:
            return stack.enter_context(started(name, arguments, _inherited() | variables, log=logs / f"{log}.log"))

        places = [",".join(map(str, gpus)) for gpus in (shares.sampling, shares.training)]
        places = [f"GPU {place}" if place else "the CPU" for place in places]
        logger.info("Starting vLLM on %s, then the trainer on %s. The logs are in %s", *places, logs)
        loading = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "PATH": f"{python.parent}:{os.getenv('PATH', '')}"}
        vllm = start("vLLM", "vllm", vllm_command(config, shares, python), on_gpus(shares.sampling) | loading)
        api = start("the Atropos API", "api", atropos_api(_port(config.env.rollout_server_url)), on_gpus([]))
        health = f"http://127.0.0.1:{_port(config.servers[0].base_url)}/health"
        for url, programs in ((config.env.rollout_server_url, (api, vllm)), (health, (vllm, api))):
            if ended := await ended_before_answer(url, *programs):
                raise ended.failure()
        trainer = start("the trainer", "trainer", [*TRAINER, *flags], on_gpus(shares.training))
        await _serve_beside(args, config, BundledTrainer(checkpoints, steps, done), trainer, vllm, api)
    return 0


async def _serve_beside(
    args: Namespace, config: Config, progress: "BundledTrainer", trainer: Program, *servers: Program
) -> None:
    environment = make_environment(args, config)
    environment.bundled_trainer = progress
    serving = asyncio.create_task(environment.env_manager())

    async def watch() -> None:
        raise (await first_to_end(*servers)).failure()

    async def train() -> None:
        if (await first_to_end(trainer)).status:
            raise trainer.failure()
        logger.info("Training has ended.")
        # Now, since its evaluation may fail or be stopped.
        print(f"The trained adapter is in {progress.checkpoints.final}", flush=True)

    training = asyncio.create_task(train())
    # A server comes first, since the others fail with it.
    tasks = [asyncio.create_task(watch()), training, serving, asyncio.create_task(_warn_while_silent(trainer))]
    try:
        running = set(tasks)
        while running & {training, serving}:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=tasks.index):
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _warn_while_silent(trainer: Program) -> None:
    """It writes a line for each step, and for each minute without a batch."""
    while trainer.log and trainer.status is None:
        if (silent := time.time() - trainer.log.stat().st_mtime) >= _SILENT_SECONDS:
            logger.warning(
                "The trainer has written nothing to %s for %.0f minutes. If it hangs, stop and run the same command.",
                trainer.log,
                silent / 60,
            )
        await asyncio.sleep(_SILENT_SECONDS - silent % _SILENT_SECONDS)


def share_gpus(config: Config, visible: list[Gpu]) -> Shares:
    """Scoring needs GPUs to itself. vLLM and the trainer share one if that is all that is left."""
    env, wanted = config.env, config.train.sampling_gpus
    if not visible:
        return Shares([], [], env.devices)
    named = env.devices.split(",") if env.scorer == "local" else []
    idle = [n for n, gpu in enumerate(visible) if gpu.used_bytes < BUSY_BYTES and gpu.label not in named]
    takes_the_rest = named == ["auto"] and needed_device(env) != "cpu"
    ours = idle[: max(0, min(wanted + 1, len(idle) - takes_the_rest))]
    if len(ours) < (wanted + 1 if wanted > 1 else 1):
        needs = f"vLLM and the trainer need {wanted + 1}" if wanted > 1 else "vLLM and the trainer can share 1"
        advice = ", and the scorer needs 1 more, unless you set --env.scorer or --env.language cpp"
        raise HostError(
            f"Too few GPUs: {len(idle)} of {len(visible)} are idle and not named in env.devices. "
            f"{needs}{advice if takes_the_rest else ''}."
        )
    rest = ",".join(visible[n].label for n in idle[len(ours) :])
    return Shares(ours[:wanted], ours[-1:], rest if takes_the_rest else env.devices)


def vllm_command(config: Config, shares: Shares, python: Path) -> list[str]:
    train = config.train
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": _port(config.servers[0].base_url),
        "max-model-len": train.sequence_length,
        "tensor-parallel-size": len(shares.sampling) or 1,
        "max-lora-rank": min(rank for rank in _VLLM_RANKS if rank >= train.lora_rank),
        "max-loras": 4,  # requests to the last few adapters are still being answered when the next one comes
        "logprobs-mode": "raw_logprobs" if config.env.temperature == 1 else "processed_logprobs",
    }
    if share := _vllm_share(config, shares):
        options["gpu-memory-utilization"] = share
    server = [str(python), *VLLM_SERVE, str(config.servers[0].model_name), "--enable-lora"]
    return [*server, *_flags(options), *train.vllm_args]


def _vllm_share(config: Config, shares: Shares) -> float:
    """Of the memory of the trainer's GPU."""
    if not shares.training or shares.sampling != shares.training:
        return 0
    given = re.findall(r"--gpu[-_]memory[-_]utilization[ =](\d*\.?\d+)", " ".join(config.train.vllm_args))
    return float(given[-1]) if given else _SHARED_GPU_MEMORY


def trainer_flags(config: Config, shares: Shares, checkpoints: Path) -> list[str]:
    env, train = config.env, config.train
    options: dict[str, object] = {
        "model-name": config.servers[0].model_name,
        "vllm-port": _port(config.servers[0].base_url),
        "atropos-url": env.rollout_server_url,
        "device": "cuda" if shares.training else "cpu",
        "save-path": checkpoints,
        "seed": env.seed,
        "training-steps": env.total_steps,
        "samples-per-step": env.batch_size,
        "seq-len": train.sequence_length,
        "lr": train.learning_rate,
        "lora-r": train.lora_rank,
    }
    return [*_flags(options), *train.trainer_args]


def _settled(config: Config, shares: Shares) -> Config:
    """With everything decided that the four programs must agree on."""
    env, [server, *others] = config.env, config.servers
    if others or (env.replay and env.replay != "examples"):
        raise InputError("`train` samples from one vLLM that it starts. Use `serve` for a replay or several servers.")
    batch = env.batch_size if env.batch_size > 0 else _GROUPS_PER_BATCH * env.group_size
    if batch % env.group_size:
        raise InputError(f"env.group_size ({env.group_size}) must divide env.batch_size ({batch}).")
    api_url = env.rollout_server_url if "rollout_server_url" in env.model_fields_set else None
    with _reserved("env.rollout_server_url", api_url) as api, _reserved("openai.base_url", server.base_url) as vllm:
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in (api, vllm)]
    steps = env.total_steps if env.total_steps > 0 else DEFAULT_STEPS
    changes = {"devices": shares.scoring, "batch_size": batch, "total_steps": steps, "rollout_server_url": urls[0]}
    model = os.path.expanduser(server.model_name or DEFAULT_MODEL)
    server = server.model_copy(update={"base_url": f"{urls[1]}/v1", "model_name": model, "follow_adapters": True})
    return replace(config, env=env.model_copy(update=changes), servers=[server])


def _scores_on_a_gpu(config: Config) -> bool:
    env = config.env
    if needed := needed_device(env):
        return needed == "cuda"
    return env.scorer != "local" or env.devices.startswith("cuda")  # `share_gpus` has named any GPUs


def _reserved(key: str, url: str | None) -> socket.socket:
    """A port that is free: the trainer would otherwise reset another run's API, or load adapters into its server."""
    if url and not is_loopback(urlsplit(url).hostname or ""):
        raise InputError(f"{key}: `train` starts its servers on this machine. Unset it, or use `serve` with your own.")
    try:
        return socket.create_server(("127.0.0.1", _port(url)))
    except OSError as error:
        raise HostError(
            f"{key}: port {_port(url)} cannot be used ({error.strerror}). Unset it for any free one."
        ) from None


def _vllm_python(config: Config) -> Path:
    name = config.train.vllm_python
    if not name and not importlib.util.find_spec("vllm"):
        raise HostError(
            "vLLM is not installed. It pins its own torch, so give it an environment of its own:\n"
            f"  python3 -m venv .venv-vllm && .venv-vllm/bin/pip install vllm=={TESTED_VLLM}\n"
            "and pass --train.vllm_python .venv-vllm/bin/python"
        )
    if not (found := shutil.which(os.path.expanduser(name or sys.executable))):
        raise InputError(f"train.vllm_python: {name} is not a program. docs/training.md shows how to install vLLM.")
    return Path(found).absolute()


def _inherited() -> dict[str, str]:
    """The trainer sends no key to vLLM, and must not reach it through a proxy."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"} | dict(os.environ)
    variables.pop("VLLM_API_KEY", None)
    direct = f"localhost,127.0.0.1,{os.getenv('no_proxy') or os.getenv('NO_PROXY', '')}".rstrip(",")
    return variables | {"no_proxy": direct}


def _port(url: str | None) -> int:
    return urlsplit(url or "").port or 0


def _flags(options: dict[str, object]) -> list[str]:
    return [part for name, value in options.items() for part in (f"--{name}", str(value))]
