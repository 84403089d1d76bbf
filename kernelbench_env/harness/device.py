"""The timing harness, and the device state that the reference and the submission must have in common."""

import contextlib
import ctypes
import gc
import inspect
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter, process_time
from typing import Any

import numpy.random
import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness import driver
from kernelbench_env.harness.waits import waited_ms
from kernelbench_env.harness.workloads import sized
from kernelbench_env.protocols import PROTOCOLS, GradingProtocol
from kernelbench_env.verdict import Precision, Protocol, Sizes

CYCLES_PER_MS = 2_000_000  # roughly
# A host that has just woken takes 0.2 ms to launch its first kernel, and that time varies.
GATE_CYCLES = CYCLES_PER_MS // 2
DISABLE_TIMING = 2


class HostClock:
    """From an idle device until it is idle again. On a GPU this counts the latency of the first launch.

    It leaves out the time for which other processes had the core, but not that for which the model's own threads had.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize

    def time(self, model: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, float]:
        synchronize, now, worked = self._synchronize, perf_counter, process_time  # before the model can rebind them
        synchronize()
        before, waited, began_work, started = now(), waited_ms(), worked(), now()
        output = model(*inputs)
        synchronize()
        ended, ended_work, waited, after = now(), worked(), waited_ms() - waited, now()
        # Some of the waits may have fallen just outside the call, so they come off a span that holds them all.
        return output, 1000 * min(ended - started, max(after - before - waited / 1000, ended_work - began_work))


class GatedClock:
    """Events on the GPU, behind a short wait that lets the host queue its first launches.

    The whole context waits for the start, and the end waits for the whole context, so no stream can run outside them.
    Needs a driver for CUDA 12.5 or later; raises DriverError on an older one.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize, self._sleep = synchronize, torch._C._cuda_sleep
        self._context = driver.call("cuCtxGetCurrent")
        self._start, self._end, self._joined = (driver.call("cuEventCreate", flags) for flags in (0, 0, DISABLE_TIMING))
        self.time(lambda: None, ())

    def time(self, model: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, float]:
        self._synchronize()
        self._sleep(GATE_CYCLES)
        self._record(self._start)
        driver.call("cuCtxWaitEvent", self._context, self._start)
        output = model(*inputs)
        try:
            self._record(self._end)
        finally:
            self._synchronize()  # after a fault, torch's error says more than the driver's
        return output, driver.call("cuEventElapsedTime", self._start, self._end)

    def _record(self, event: object) -> None:
        driver.call("cuCtxRecordEvent", self._context, self._joined)
        driver.call("cuStreamWaitEvent", 0, self._joined, 0)
        driver.call("cuEventRecord", event, 0)


DTYPES = {"tf32": torch.float32, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CPU_CACHE_BYTES = 4 << 20
M_TRIM_THRESHOLD, M_MMAP_MAX, M_PERTURB = -1, -4, -6


def init_arguments(problem: dict[str, Any], sizes: Sizes | None = None) -> tuple[Sequence[Any], dict[str, Any]]:
    """From the problem's globals. `[arguments, keywords]` is taken as such where `Model` accepts it."""
    with sized(problem, sizes or {}):
        arguments = problem["get_init_inputs"]()
    match arguments:
        case [list() | tuple() as positional, dict() as keywords]:
            with contextlib.suppress(TypeError):
                inspect.signature(problem["Model"]).bind(*positional, **keywords)
                return positional, keywords
    return arguments, {}


def set_tf32_flags(protocol: GradingProtocol, precision: Precision) -> None:
    """As both models find them on a GPU."""
    flags = (False, True) if protocol.torch_defaults else (precision != "fp32",) * 2
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = flags


class Device:
    """The one device that this process can see."""

    def __init__(self, kind: str, protocol: Protocol, precision: Precision) -> None:
        self.kind, self.protocol, self.precision = kind, PROTOCOLS[protocol], precision
        self.is_gpu = kind == "cuda"
        self.dtype = DTYPES[precision]
        self.synchronize: Callable[[], None] = torch._C._cuda_synchronize if self.is_gpu else lambda: None
        if self.is_gpu:
            cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        else:
            cache_bytes = CPU_CACHE_BYTES
            # Freed memory is kept, as torch keeps it on a GPU; otherwise page faults would be most of what is timed.
            libc = ctypes.CDLL(None)
            libc.mallopt(M_MMAP_MAX, 0)
            libc.mallopt(M_TRIM_THRESHOLD, (1 << 31) - 1)
        self._flush = torch.zeros(cache_bytes // 2, dtype=torch.int32, device=kind)
        self._clock: HostClock | GatedClock = HostClock(self.synchronize)
        if self.is_gpu:
            with contextlib.suppress(driver.DriverError):
                self._clock = GatedClock(self.synchronize)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self.reset_flags()

    def reset_flags(self) -> None:
        if self.is_gpu or self.protocol.torch_defaults:
            set_tf32_flags(self.protocol, self.precision)

    def allow_tf32(self, allowed: bool) -> None:
        if self.is_gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed

    def seed(self, seed: int) -> None:
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        self.seed_torch(seed)

    def seed_torch(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.is_gpu:
            torch.cuda.default_generators[0].manual_seed(seed)

    def has_drawn(self, seed: int) -> bool:
        """Whether any generator has been used since it was given this seed. Uses them itself."""

        def next_draws() -> tuple[float, ...]:
            of_torch = (torch.rand((), device=kind).item() for kind in ("cpu", self.kind))
            return random.random(), numpy.random.random(), *of_torch

        draws = next_draws()
        self.seed(seed)
        return draws != next_draws()

    def construct(self, model_class: Callable[..., Any], problem: dict[str, Any], seed: int, sizes: Sizes) -> Any:
        """A model in train mode. Drawing its weights on the device takes a fraction of the time."""
        on_gpu = self.is_gpu and not self.protocol.torch_defaults
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Unlike a default device, this also moves `torch.Tensor(n, m)`, which models often write.
            torch.set_default_tensor_type("torch.cuda.FloatTensor" if on_gpu else "torch.FloatTensor")
            try:
                self.seed(seed)
                arguments, keywords = init_arguments(problem, sizes)
                self.seed(seed)
                model = model_class(*arguments, **keywords)
                if isinstance(model, torch.nn.Module) and any(map(torch.nn.parameter.is_lazy, model.parameters())):
                    # A lazy module draws its weights in its first call, as if it had been given its sizes here.
                    with torch.random.fork_rng([0] if self.is_gpu else []), sized(problem, sizes):
                        inputs = problem["get_inputs"]()
                    kind = self.kind if on_gpu else "cpu"
                    model.to(kind)(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(kind), list(inputs)))
            finally:
                torch.set_default_tensor_type("torch.FloatTensor")
        model.to(self.kind)
        return model if self.dtype == torch.float32 else model.to(self.dtype)

    def timed_call(
        self, model: Callable[..., Any], inputs: Sequence[Any], seed: int, flushed: Callable[[], object] = list
    ) -> tuple[Any, float]:
        """The output and its milliseconds, from a cold L2 until every stream is idle."""
        self.seed(seed)
        gc.disable()
        try:
            if self.is_gpu:
                with contextlib.suppress(driver.DriverError):  # on devices that cannot pin anything in L2
                    driver.call("cuCtxResetPersistingL2Cache")
            self._flush.fill_(1)
            # Reading it back leaves clean lines, so the timed call does not pay for writing ours out.
            self._flush.amax()
            flushed()
            return self._clock.time(model, inputs)
        finally:
            gc.enable()

    @contextlib.contextmanager
    def spoiling_free_memory(self) -> Iterator[None]:
        """Has `torch.empty` give NaN. It tends to hold zeros or an earlier output, which may be right by luck."""
        if self.is_gpu:
            for segment in torch.cuda.memory_snapshot():
                for block in segment["blocks"]:
                    # A graph's own pool is still in use where it is free.
                    if block["state"] == "inactive" and not any(segment["segment_pool_id"]):
                        driver.call("cuMemsetD8", block["address"], 0xFF, block["size"])
            yield
            return
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_PERTURB, 0x100)  # new memory gets the complement of the low byte
        try:
            yield
        finally:
            mallopt(M_PERTURB, 0)

    def warm_libraries(self) -> None:
        """cuBLAS and cuDNN load each family of kernels at its first use, which would be on a verdict's time."""
        if self.is_gpu:
            x = torch.ones(64, 64, 16, 16, device=self.kind, dtype=self.dtype)  # large enough for tensor cores
            weight = x[:, 0, 0, 0].contiguous()
            torch.nn.functional.conv2d(x, x[:, :, :3, :3].contiguous(), weight).relu()
            torch.nn.functional.batch_norm(x, None, None, weight, weight, training=True)
            torch.nn.functional.linear(x, x[0, 0], x[0, 0, 0])
            matrix = x.new_ones(2048, 2048)
            torch.nn.functional.linear(matrix[:1024], matrix, matrix[0])
            torch.nn.functional.conv_transpose3d(x.new_ones(8, 3, 8, 16, 16), x.new_ones(3, 16, 3, 3, 3), stride=2)
            self.synchronize()
