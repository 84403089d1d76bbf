import ctypes

import pytest
import torch

from kernelbench_env.compiler.builder import Builder
from kernelbench_env.harness.messages import PROBE_SOURCE
from kernelbench_env.harness.tracing import Tracer


class Deep(torch.nn.Module):
    """With more operands than the probe reads in one batch, and of two sizes."""

    def __init__(self, kernel_at):
        super().__init__()
        self.kernel_at = kernel_at

    def forward(self, x):
        for layer in range(800):
            x = (x.double() + 1).float()
            if layer == self.kernel_at:
                ctypes.c_float.from_address(x.data_ptr()).value += 0.5  # as a kernel would, unseen by torch
        return x


@pytest.mark.parametrize("kernel_at", [None, 0, 400, 799])
async def test_new_values_are_found_at_any_depth_and_only_where_there_are_some(kernel_at, cache_dir, make_device):
    probe = await Builder(cache_dir, capability=None, workers=1, cache_bytes=10**10).build_library(PROBE_SOURCE)
    work = Tracer(str(probe), make_device()).call(Deep(kernel_at), [torch.rand(64)], 0, trace=True, values=True)[2]
    assert work.new_values == (kernel_at is not None)
