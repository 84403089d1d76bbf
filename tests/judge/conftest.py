import random
import secrets

import pytest
import torch

from kernelbench_env.harness.device import Device


@pytest.fixture
def make_device(monkeypatch):
    """Seeds the judge's draws, and undoes what a Device does to its whole process, such as switching off gradients."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    threads = torch.get_num_threads()
    yield lambda protocol="strict", precision="tf32": Device("cpu", protocol, precision)
    torch.set_grad_enabled(True)
    torch.set_num_threads(threads)
