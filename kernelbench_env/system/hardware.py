"""This machine's devices, as prompts and records describe them."""

import platform
from pathlib import Path

import psutil

from kernelbench_env.verdict import DeviceInfo


def describe_device(language: str, gpu: int | None) -> DeviceInfo:
    """The GPU of that number, which starts CUDA, or the CPU for None."""
    import torch

    if gpu is None:
        vectors = torch.backends.cpu.get_cpu_capability()
        return DeviceInfo(
            kind="cpu",
            name=_cpu_name(),
            language=language,
            memory_bytes=psutil.virtual_memory().total,
            vectors=None if vectors in ("DEFAULT", "NO AVX") else vectors,
        )
    card = torch.cuda.get_device_properties(gpu)
    capability = f"{card.major}.{card.minor}"
    return DeviceInfo(
        kind="cuda", name=card.name, language=language, capability=capability, memory_bytes=card.total_memory
    )


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name", platform.machine())
    if name == "unknown":  # as gVisor says of every CPU, which would make different ones' speeds look comparable
        name = f"{fields.get('vendor_id')} family {fields.get('cpu family')} model {fields.get('model')}"
    return f"CPU ({name})"


def example_device(language: str, gpu: bool) -> DeviceInfo:
    """For a prompt that is made without the scorer."""
    if gpu:
        return DeviceInfo(kind="cuda", name="NVIDIA H100", language=language, capability="9.0", memory_bytes=80 << 30)
    return DeviceInfo(kind="cpu", name="CPU (x86-64)", language=language, memory_bytes=16 << 30, vectors="AVX2")
