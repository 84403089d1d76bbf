import pytest
import torch

from kernelbench_env.harness.device import Device


@pytest.fixture
def make_device():
    """A Device switches off gradients for its whole process, which other tests need."""
    threads = torch.get_num_threads()
    yield lambda protocol="strict", precision="tf32": Device("cpu", protocol, precision)
    torch.set_grad_enabled(True)
    torch.set_num_threads(threads)
