"""kernelbench-env on Modal. docs/deployment.md is the manual.

modal deploy modal_deploy.py            scoring workers for `--env.scorer modal`, and the web endpoint
modal run modal_deploy.py::NAME --help  gpu_tests, score, job, train or inspect
"""

import os
import sys
from pathlib import Path
from typing import Any

import modal

from kernelbench_env.cli import modal_jobs, modal_run
from kernelbench_env.confinement.policy import SKIP_VARIABLE
from kernelbench_env.scorers.modal import deployment, worker

ROOT = Path(__file__).parent
VOLUME_PATH = Path(os.environ.get("KERNELBENCH_ENV_VOLUME_PATH", "/runs"))
HOUR = 3600

with modal_run.clear_errors():
    GPU_TYPE = os.environ.get("KERNELBENCH_ENV_GPU", deployment.DEFAULT_GPU)
    GPU = deployment.pinned(GPU_TYPE)
    SERVICE = modal_run.worker_settings(os.environ.get("KERNELBENCH_ENV_SERVICE", ""), GPU_TYPE)
    TRAINER_PACKAGES = modal_run.words(os.environ.get("KERNELBENCH_ENV_PIP", ""))

app = modal.App(deployment.app_name())
volume = modal.Volume.from_name(f"{deployment.app_name()}-runs", create_if_missing=True)
RUNS: dict[Any, Any] = {VOLUME_PATH: volume}
RUNS_READ_ONLY: dict[Any, Any] = {VOLUME_PATH: volume.with_mount_options(read_only=True)}


def with_files(base: modal.Image, *names: str, target: str = "/opt/source") -> modal.Image:
    for name in names:
        if (ROOT / name).is_dir():
            base = base.add_local_dir(ROOT / name, f"{target}/{name}", copy=True, ignore=["**/__pycache__"])
        else:
            base = base.add_local_file(ROOT / name, f"{target}/{name}", copy=True)
    return base


# nvcc and torch must be of one CUDA version.
libraries = (
    modal.Image.from_registry("nvidia/cuda:13.0.1-devel-ubuntu24.04", add_python="3.12")
    .entrypoint([])
    .apt_install("g++", "cuda-nsight-systems-13-0")
    .env({"CXX": "g++", "CC": "gcc"})
)
if modal.is_local():  # a container imports this file too, without the checkout
    libraries = with_files(libraries, "constraints.txt").pip_install_from_pyproject(
        str(ROOT / "pyproject.toml"), ["service"], extra_options="--constraint /opt/source/constraints.txt"
    )

# A container imports this file again, and must find the same app and volume.
PASSED_ON = {deployment.APP_VARIABLE: deployment.app_name(), SKIP_VARIABLE: os.environ.get(SKIP_VARIABLE, "")}

installed = with_files(libraries, "kernelbench_env", "prompts", "configs", "pyproject.toml", "README.md", "LICENSE")
installed = installed.env(PASSED_ON).run_commands(
    "pip wheel --no-deps --wheel-dir /opt/wheel /opt/source && pip install --no-deps /opt/wheel/*.whl"
)
# Leaves the precompiled headers in the image. On the workers' GPU, since they are keyed by it and by its host's CPU.
image = installed.run_commands("kernelbench-env doctor", gpu=GPU)
trainer_image = image.pip_install(*TRAINER_PACKAGES) if TRAINER_PACKAGES else image
tests_image = image.pip_install("pytest", "pytest-asyncio", "pytest-timeout")
tests_image = with_files(tests_image, "tests", "pyproject.toml", target="/opt/checks")

SIZE: dict[str, Any] = {"cpu": deployment.WORKER_CORES, "memory": deployment.WORKER_MEMORY_MIB}
UNTRUSTED = {"image": image, "block_network": True, "restrict_modal_access": True, "timeout": HOUR, **SIZE}
SCALING: dict[str, Any] = {"gpu": GPU, "scaledown_window": deployment.SCALEDOWN_SECONDS, "startup_timeout": HOUR // 2}
concurrent = modal.concurrent(max_inputs=deployment.MAX_INPUTS, target_inputs=deployment.TARGET_INPUTS)


@app.cls(**UNTRUSTED, **SCALING, max_containers=1, allow_pickle=False)
@concurrent
class Worker:
    settings: str = modal.parameter(default="{}")
    lane: int = modal.parameter(default=0)  # each value has its own container, so the client can keep siblings together

    @modal.enter()
    async def start(self) -> None:
        self.worker = worker.Worker()
        await self.worker.start(self.settings)

    @modal.method()
    async def answer(self, payload: bytes) -> dict[str, str | bytes]:
        return await self.worker.answer(payload)

    @modal.exit()
    async def close(self) -> None:
        await self.worker.close()


# Modal's own web plumbing needs its API, so this container is not restricted from it.
@app.cls(
    image=image.env({"SERVICE_SETTINGS": SERVICE}),
    block_network=True,
    timeout=HOUR,
    max_containers=deployment.MAX_CONTAINERS,
    **SIZE,
    **SCALING,
)
@concurrent
class Service:
    @modal.enter()
    async def start(self) -> None:
        self.worker = worker.Worker()
        await self.worker.start(os.environ["SERVICE_SETTINGS"])

    @modal.asgi_app(requires_proxy_auth=True)
    def web(self) -> object:
        return self.worker.web_app()

    @modal.exit()
    async def close(self) -> None:
        await self.worker.close()


@app.function(image=tests_image, timeout=2 * HOUR, **SIZE)
def run_gpu_tests(arguments: list[str]) -> int:
    return modal_run.in_container(modal_jobs.gpu_tests, Path("/opt/checks"), arguments)


@app.function(**UNTRUSTED, allow_pickle=False, single_use_containers=True)
async def run_score(problem: str, completion: str, settings: str, profile: bool) -> dict[str, object]:
    return await modal_jobs.score(problem, completion, settings, profile)


@app.function(image=installed, volumes=RUNS, allow_pickle=False)
def keep_file(path: str, content: bytes) -> None:
    (VOLUME_PATH / path).parent.mkdir(parents=True, exist_ok=True)
    (VOLUME_PATH / path).write_bytes(content)
    volume.commit()


@app.function(image=trainer_image, volumes=RUNS, timeout=24 * HOUR, single_use_containers=True, **SIZE)
def run_job(job: dict[str, object]) -> int:
    return modal_run.in_container(
        modal_jobs.run_job, modal_jobs.ModalJob.model_validate(job), VOLUME_PATH, volume.commit
    )


@app.function(image=installed, volumes=RUNS_READ_ONLY, cpu=2, memory=16 << 10, timeout=HOUR)
def run_inspect(name: str, arguments: list[str]) -> int:
    return modal_run.in_container(modal_jobs.inspect, VOLUME_PATH, name, arguments)


def on_gpu(function: modal.Function, gpu: str, **options: Any) -> modal.Function:
    return function.with_options(gpu=deployment.pinned(gpu), **SIZE, **options)


def launch(job: modal_jobs.ModalJob, gpu: str, secret_names: str, retries: int | None = None) -> None:
    secrets = [modal.Secret.from_name(name) for name in secret_names.replace(",", " ").split()]
    # Spawned, so that it outlives this process under `modal run --detach`.
    sys.exit(on_gpu(run_job, gpu, secrets=secrets, retries=retries).spawn(job.model_dump()).get())


@app.local_entrypoint()
def gpu_tests(gpu: str = GPU_TYPE, pytest_args: str = "") -> None:
    """Run the GPU tests against the built wheel, and exit with their status."""
    with modal_run.clear_errors():
        sys.exit(on_gpu(run_gpu_tests, gpu).remote(modal_run.words(pytest_args)))


@app.local_entrypoint()
def score(problem: str, answer: str, gpu: str = GPU_TYPE, settings: str = "", profile: bool = False) -> None:
    """Score one solution. --settings takes --env.KEY flags, and --profile saves a trace on the volume."""
    with modal_run.clear_errors():
        deployment.refuse_pickles()
        remote = on_gpu(run_score, gpu).remote
        sys.exit(modal_run.score(problem, answer, gpu, settings, profile, remote, keep_file.remote))


@app.local_entrypoint()
def job(
    command: str = "",
    gpu: str = GPU_TYPE,
    environment: str = "",
    scoring_gpus: int = 1,
    compile: str = "",
    nsys: bool = False,
    files: str = "",
    name: str = "",
    secrets: str = "",
) -> None:
    """Run a shell command. With --environment "serve ...", the environment scores on the container's last GPUs."""
    with modal_run.clear_errors():
        options: dict[str, Any] = {"name": name, "files": files, "compile": compile, "nsys": nsys}
        launch(modal_run.plan_job(command, gpu, environment, scoring_gpus=scoring_gpus, **options), gpu, secrets)


@app.local_entrypoint()
def train(
    command: str = "",
    name: str = "",
    gpu: str = GPU_TYPE,
    environment: str = "serve",
    files: str = "",
    secrets: str = "",
) -> None:
    """Run a trainer while the deployed workers score. The same name resumes the same run."""
    with modal_run.clear_errors():
        planned = modal_run.plan_job(command, gpu, environment, scoring_gpus=None, name=name, files=files)
        launch(planned, gpu, secrets, retries=10)  # each carries the run over one more 24 hour limit


@app.local_entrypoint()
def inspect(name: str, inspect_args: str = "") -> None:
    """Verify a run on the volume, without a GPU. Paths in --inspect-args start at the run's name."""
    with modal_run.clear_errors():
        sys.exit(run_inspect.remote(name, modal_run.words(inspect_args)))
