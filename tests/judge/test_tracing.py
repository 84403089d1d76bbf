import contextlib
import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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


@pytest.fixture
async def has_new_values(cache_dir, make_device):
    probe = await Builder(cache_dir, capability=None, workers=1, cache_bytes=10**10).build_library(PROBE_SOURCE)
    tracer = Tracer(str(probe), make_device())
    return lambda model: tracer.call(model, [torch.rand(64)], 0, "values").work.new_values


@pytest.mark.parametrize("kernel_at", [None, 0, 400, 799])
def test_new_values_are_found_at_any_depth_and_only_where_there_are_some(kernel_at, has_new_values):
    assert has_new_values(Deep(kernel_at)) == (kernel_at is not None)


@pytest.mark.parametrize(
    "aside", [lambda x: torch.vmap(torch.neg)(x.view(8, 8)), lambda _: torch.empty(4, device="meta")]
)
def test_a_tensor_that_cannot_be_read_does_not_make_torchs_values_look_new(aside, has_new_values):
    class Model(torch.nn.Module):
        def forward(self, x):
            aside(x)
            return x * x + 1

    assert not has_new_values(Model())


def test_a_batch_is_read_without_python_although_a_dispatch_mode_was_left_on(has_new_values):
    """Waiting for Python there would deadlock with any other thread that runs an operator."""
    stacked = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.stack.default:
                stacked.append(len(args[0]))
            return operator(*args, **(kwargs or {}))

    class Model(torch.nn.Module):
        def forward(self, x):
            y = x * x + 1
            stack.enter_context(Mode())
            return y

    with contextlib.ExitStack() as stack:
        assert not has_new_values(Model())
    assert set(stacked) == {4}  # the parts of one fingerprint, which is read at once and without the lock
