"""Which GPUs are found, with NVML imitated."""

from types import SimpleNamespace

import pynvml
import pytest

from kernelbench_env.engine.devices import visible_gpus
from kernelbench_env.errors import HostError


@pytest.fixture
def visible(monkeypatch):
    """A host with three cards: the first is withheld, and the last has a MIG instance. A handle is a UUID."""

    def among(known, error):
        def find(key):
            if key not in known:
                raise pynvml.NVMLError(error)
            return known[key]

        return find

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": among({1: "GPU-b", 2: "GPU-c"}, pynvml.NVML_ERROR_NO_PERMISSION),
        "DeviceGetHandleByUUID": among({"MIG-x": "MIG-x"}, pynvml.NVML_ERROR_NOT_FOUND),
        "DeviceGetDeviceHandleFromMigDeviceHandle": {"MIG-x": "GPU-c"}.get,
        "DeviceGetUUID": str,
        "DeviceGetCudaComputeCapability": among({"GPU-b": (8, 0), "GPU-c": (9, 0)}, pynvml.NVML_ERROR_INVALID_ARGUMENT),
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=0, total=80 << 30),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def found(listed=None):
        if listed is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        return [(gpu.label, gpu.uuid, gpu.capability) for gpu in visible_gpus()]

    return found


def test_a_gpu_that_may_not_be_read_is_left_out(visible):
    assert visible() == [("cuda:0", "GPU-b", "8.0"), ("cuda:1", "GPU-c", "9.0")]
    assert visible("1,7,0") == [("cuda:0", "GPU-c", "9.0")]


def test_a_mig_instance_is_a_gpu_of_its_cards_architecture(visible):
    assert visible("MIG-x") == [("cuda:0", "MIG-x", "9.0")]


def test_an_unknown_mig_instance_does_not_mean_the_cpu(visible):
    with pytest.raises(HostError, match="MIG-y: Not Found"):
        visible("MIG-y")
