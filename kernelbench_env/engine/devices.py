"""Which devices the `devices` setting means on this host. Asks NVML, so that this process never starts CUDA."""

import contextlib
import logging
import os
from dataclasses import dataclass

import pynvml

from kernelbench_env.compiler.workshop import FAST_BYTES
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.host import memory_bytes
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.judge.jobs import Assignment
from kernelbench_env.languages import needed_device

logger = logging.getLogger(__name__)

BUSY_BYTES = 2 << 30
# A judge and its runner need a core between them, and the next runner another.
CORES_PER_JUDGE = 2


@dataclass(frozen=True)
class Gpu:
    label: str  # cuda:N, counted among the visible GPUs in PCI order, as nvidia-smi does
    uuid: str
    capability: str
    used_bytes: int
    total_bytes: int | None = None


def visible_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    with contextlib.ExitStack() as stack:
        stack.callback(pynvml.nvmlShutdown)
        handles = []
        for n in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # one that is withheld from us, as it is from CUDA
                handles.append(pynvml.nvmlDeviceGetHandleByIndex(n))
        by_name = {str(n): handle for n, handle in enumerate(handles)}
        by_uuid = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        gpus: list[Gpu] = []
        for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(by_name)).replace(" ", "").split(","):
            matches = [handle for uuid, handle in by_uuid.items() if name and uuid.startswith(name)]
            if name.startswith("MIG-"):
                handle, card = _mig_instance(name)
            elif name in by_name or len(matches) == 1:
                handle = card = by_name[name] if name in by_name else matches[0]
            else:
                break  # as CUDA does at an entry that it does not know
            capability = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(card))
            gpus.append(Gpu(f"cuda:{len(gpus)}", pynvml.nvmlDeviceGetUUID(handle), capability, *_memory(handle)))
        return gpus


def _mig_instance(uuid: str) -> tuple[object, object]:
    """Its handle, and its card's."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    except pynvml.NVMLError as error:
        raise HostError(f"CUDA_VISIBLE_DEVICES names {uuid}: {error}. `nvidia-smi -L` lists the UUIDs.") from None


def choose_gpus(settings: ScoringSettings, visible: list[Gpu]) -> list[Gpu]:
    """No GPU means the CPU."""
    language, needed = settings.language, needed_device(settings)
    if settings.devices == "cpu" or (settings.devices == "auto" and (not visible or needed == "cpu")):
        if needed == "cuda":
            if settings.devices == "cpu":
                raise InputError(f"language: {language} cannot run with devices: cpu. Use language: cpp.")
            raise HostError(f"language: {language} needs an NVIDIA GPU, and none is visible. Try cpp.")
        return []
    if needed == "cpu":
        raise InputError(f"language: {language} runs on the CPU. Set devices to cpu, or choose cuda or triton.")
    if settings.devices == "auto":
        if idle := [gpu for gpu in visible if gpu.used_bytes < BUSY_BYTES]:
            return idle
        raise HostError("Every GPU is in use, and timing needs one to itself. Free one, or name one in `devices`.")
    by_label = {gpu.label: gpu for gpu in visible}
    if missing := [label for label in settings.devices.split(",") if label not in by_label]:
        raise HostError(f"devices: {', '.join(missing)} not found. Visible GPUs: {', '.join(by_label) or 'none'}.")
    chosen = [by_label[label] for label in settings.devices.split(",")]
    for gpu in chosen:
        if gpu.used_bytes >= BUSY_BYTES:
            logger.warning("%s already has %d GiB in use, which kernels cannot have.", gpu.label, gpu.used_bytes >> 30)
    return chosen


def build_workers(settings: ScoringSettings, gpus: int) -> int:
    """Builds at a time on this host, by default on the cores that the GPUs' judges leave, as far as memory allows."""
    cores = len(os.sched_getaffinity(0)) - CORES_PER_JUDGE * gpus
    return settings.build_workers or max(1, min(cores, memory_bytes() // FAST_BYTES))


def assignments(settings: ScoringSettings, gpus: list[Gpu], first_core: int | None = None) -> dict[str, Assignment]:
    cores = sorted(os.sched_getaffinity(0))
    uuids: dict[str, str | None] = {gpu.label: gpu.uuid for gpu in gpus} or {"cpu": None}
    first = os.getpid() if first_core is None else first_core  # so that two scorers on one host seldom share a core
    return {
        label: Assignment(settings, uuid, cores[(first + n * max(1, len(cores) // len(uuids))) % len(cores)])
        for n, (label, uuid) in enumerate(uuids.items())
    }


def _memory(handle: object) -> tuple[int, int | None]:
    """The bytes that are used, and all."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return int(memory.used), int(memory.total)
    except pynvml.NVMLError:  # not reported where the GPU shares the host's memory
        return 0, None
