"""`doctor`: check that this machine can build and score kernels, and say what is missing."""

import asyncio
import importlib.metadata
import os
import platform
import subprocess
from argparse import Namespace

from kernelbench_env import confinement, scorers
from kernelbench_env.cli.terminal import printable
from kernelbench_env.compiler.builder import Builder
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.devices import BUSY_BYTES, visible_gpus
from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.harness.messages import PROBE_SOURCE
from kernelbench_env.settings import Config

# Grading uses parts of torch that are private, and may change in any release.
TESTED_ON_GPU = "2.11"
TESTED_TORCH = (TESTED_ON_GPU, "2.14")


async def run(args: Namespace, config: Config) -> int:
    settings = config.env.scoring()
    _line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("torch", "triton"):
        _line(package, _version(package))
    if _torch_release() not in TESTED_TORCH:
        _line("warning", f"Grading is tested only with torch {' and '.join(TESTED_TORCH)}. Run `scripts/test` first.")
    if settings.scorer == "local":
        await _describe_host(settings)
    try:
        async with scorers.open_scorer(settings) as scorer:
            device = scorer.device
    except KernelBenchEnvError as error:
        _line("scoring", f"FAILED. {error}")
        return 1
    _line("confinement", ", ".join(device.confinement) or "none")
    if missing := [layer for layer in confinement.LAYERS if layer not in device.confinement]:
        _line("not active", f"{', '.join(missing)} (see docs/confinement.md)")
    if settings.scorer == "local" and await asyncio.to_thread(_environment_is_readable):
        _line("warning", "A submission can read other processes' environment variables here. Keep keys off this host.")
    _line("scoring", f"ok. A known-good {device.language} kernel is correct on {device.count} x {device.name}.")
    return 0


async def _describe_host(settings: ScoringSettings) -> None:
    gpus = await asyncio.to_thread(visible_gpus)
    for gpu in gpus:
        state = f"busy, {gpu.used_bytes >> 30} GiB in use" if gpu.used_bytes >= BUSY_BYTES else "idle"
        _line(gpu.label, f"compute capability {gpu.capability}, {state}")
    if not gpus:
        _line("gpu", "none visible, so only `cpp` kernels can be scored")
    elif _torch_release() != TESTED_ON_GPU:
        _line("warning", f"On a GPU, grading has run only with torch {TESTED_ON_GPU}, which constraints.txt installs.")
    _line("cache", str(settings.cache_dir))
    capability = gpus[0].capability if gpus else None
    builder = Builder(settings.cache_dir, capability=capability, workers=1, cache_bytes=int(settings.cache_gb * 1e9))
    try:
        await builder.build_library(PROBE_SOURCE)
    except (KernelBenchEnvError, ValueError) as error:  # the latter for a layer of confinement that does not exist
        _line("toolchain", f"FAILED. {error}")
        return
    finally:
        builder.close()
    _line("toolchain", str(builder.toolchain))
    if builder.toolchain and builder.toolchain.cuda_problem:
        _line("nvcc", f"{builder.toolchain.cuda_problem} Triton and `cpp` do not need it.")


def _environment_is_readable() -> bool:
    """No layer hides /proc. Linux refuses these reads to a confined process, and gVisor does not."""
    with confinement.private_folder() as folder:
        policy = confinement.Policy(folder)
        argv = confinement.command(policy, ["head", "-c1", f"/proc/{os.getpid()}/environ"])
        return bool(subprocess.run(argv, env=confinement.environment(policy), capture_output=True).stdout)


def _torch_release() -> str:
    return ".".join(_version("torch").split(".")[:2])


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _line(subject: str, finding: str) -> None:
    print(f"{subject:12} {printable(finding)}", flush=True)
