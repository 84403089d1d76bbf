"""The caller's half of the entry points in `modal_deploy.py`: checks the flags before a container is paid for."""

import contextlib
import json
import secrets
import shlex
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kernelbench_env.cli import refuse_unknown, scorer, status_of
from kernelbench_env.cli.modal_jobs import ModalJob, pack, run_folder
from kernelbench_env.cli.terminal import start_logging
from kernelbench_env.errors import HostError, InputError, KernelBenchEnvError
from kernelbench_env.languages import language_for
from kernelbench_env.problems import load_problem
from kernelbench_env.rewards import RewardContext, reward
from kernelbench_env.scorers.modal import deployment
from kernelbench_env.scorers.service.access import is_loopback
from kernelbench_env.settings import Config, load_config, split_flags
from kernelbench_env.settings.inference import DEFAULT_URL
from kernelbench_env.system.resources import read_text
from kernelbench_env.system.tasks import run_blocking
from kernelbench_env.verdict import Status, Verdict


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except KernelBenchEnvError as error:
        sys.exit(status_of(error))


def in_container(work: Callable[..., int], *arguments: object) -> int:
    """A status in place of an exception, which Modal would answer by running the job again."""
    start_logging()
    try:
        return work(*arguments)
    except KernelBenchEnvError as error:
        return status_of(error)


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"Cannot split the arguments: {error}.") from None


def worker_settings(flags: str, gpu: str) -> str:
    """The scoring settings among `--env.KEY VALUE` flags, as a container takes them."""
    env = _config(words(flags), None, only_settings=True).env
    values = env.scoring().model_dump(mode="json", exclude={"scorer", "cache_dir", "devices"})
    values["language"] = language_for(env, gpu=deployment.gpu_count(gpu) > 0).name
    return json.dumps(values | {"build_workers": env.build_workers or deployment.WORKER_CORES})


def score(
    problem: str,
    answer: str,
    gpu: str,
    flags: str,
    profile: bool,
    remote: Callable[[str, str, str, bool], dict[str, Any]],
    keep: Callable[[str, bytes], object],
) -> int:
    """Prints what `score --json` would. The problem is read here, since the container has no network."""
    env = _config(words(flags), None, only_settings=True).env
    completion, loaded = read_text(answer), load_problem(problem, env.dataset)
    result = remote(loaded.model_dump_json(), completion, worker_settings(flags, gpu), profile)
    if "error" in result:
        raise HostError(result["error"])
    verdict = Verdict.model_validate_json(result["verdict"])
    earned = run_blocking(reward(verdict, env, RewardContext(loaded, completion)))
    print(json.dumps({"answer": answer, **verdict.model_dump(mode="json"), "reward": earned}))
    if "trace" in result:
        path = f"profiles/{_new_name(Path(answer).stem)}.json.gz"
        keep(path, result["trace"])
        print(f"The profile is on the volume, as {path}.", file=sys.stderr)
    elif "trace_error" in result:
        raise HostError(result["trace_error"])
    elif profile:
        print("Only a correct solution is profiled.", file=sys.stderr)
    return int(verdict.status is Status.UNSCORED)


def plan_job(
    command: str,
    gpu: str,
    environment: str = "",
    *,
    scoring_gpus: int | None,
    name: str = "",
    files: str = "",
    compile: str = "",
    nsys: bool = False,
) -> ModalJob:
    """`scoring_gpus` of None leaves the scoring to the deployed workers."""
    gpus, arguments = deployment.gpu_count(gpu), words(environment)
    if (arguments[:1] == ["train"]) == bool(command.strip()):
        raise InputError(
            'Expected either your own trainer as --command, or --environment "train ..." for the bundled one.'
        )
    name = name or _new_name("job")  # chosen here, so that a preempted job comes back to the same folder
    run_folder(Path(), name)
    beside: dict[str, Any] = {}
    if arguments:
        if scoring_gpus is None:
            arguments += ["--env.scorer", "modal"]
        elif gpus and not 0 < scoring_gpus <= gpus:
            raise InputError(f"--scoring-gpus: expected 1 to {gpus}. Ask for more with, say, --gpu H100:4.")
        beside = _environment(arguments, Path(files)) | {"scoring_gpus": min(scoring_gpus or 0, gpus)}
    packed = pack(Path(files).expanduser()) if files else b""
    print(f"Its folder on the volume is {name}.", file=sys.stderr)
    return ModalJob(name=name, command=command, compile=compile, nsys=nsys, files=packed, gpus=gpus, **beside)


def _environment(arguments: list[str], files: Path) -> dict[str, Any]:
    if arguments[0] not in ("train", "serve", "scorer"):
        raise InputError(
            "--environment: expected `train ...`, `serve ...` for your Atropos trainer, or `scorer ...` for another."
        )
    config = _config(arguments[1:], files, only_settings=arguments[0] != "scorer")
    if arguments[0] == "train":
        return {"environment": arguments}
    if arguments[0] == "scorer":
        port = _parse(split_flags(arguments[1:])[1], only_settings=False).port
        return {"environment": arguments, "after": [f"http://127.0.0.1:{port}/health"]}
    api = urlsplit(config.env.rollout_server_url)
    servers = [] if config.env.replay else [server.base_url or DEFAULT_URL for server in config.servers]
    return {
        "environment": arguments,
        "api_port": api.port if is_loopback(api.hostname or "") else None,
        "after": [url for url in servers if is_loopback(urlsplit(url).hostname or "")],
    }


def _config(arguments: list[str], folder: Path | None, only_settings: bool) -> Config:
    """A config file is looked for in `folder`, which becomes the container's working directory."""
    flags, rest = split_flags(arguments)
    name = _parse(rest, only_settings).config
    return load_config(str(folder / name) if folder and name and (folder / name).is_file() else name, flags)


def _parse(arguments: list[str], only_settings: bool) -> Any:
    parser = ArgumentParser("kernelbench-env", add_help=False)
    parser.add_argument("--config")
    if not only_settings:
        scorer.add_arguments(parser)
    parsed, unknown = parser.parse_known_args(arguments)
    refuse_unknown(unknown)
    return parsed


def _new_name(stem: str) -> str:
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
