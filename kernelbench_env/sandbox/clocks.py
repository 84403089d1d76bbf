"""Timing one call, with every stream included."""

import ctypes
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch

from kernelbench_env.sandbox import driver

# About half a millisecond. A host that has just woken takes 0.2 ms to launch its first kernel, and that time varies.
GATE_CYCLES = 1_000_000
DISABLE_TIMING = 2


class HostClock:
    """From an idle device until it is idle again. On a GPU this counts the latency of the first launch."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize

    def time(self, model: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, float]:
        synchronize, now = self._synchronize, perf_counter  # bound before the model can rebind them
        synchronize()
        started = now()
        output = model(*inputs)
        synchronize()
        return output, (now() - started) * 1000


class GatedClock:
    """Events on the GPU, behind a short wait that lets the host queue its first launches.

    The whole context waits for the start, and the end waits for the whole context, so no stream can run outside them.
    Needs a driver for CUDA 12.5 or later; raises DriverError on an older one.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize, self._sleep = synchronize, torch._C._cuda_sleep
        self._context, self._start, self._end, self._joined = (ctypes.c_void_p() for _ in range(4))
        driver.call("cuCtxGetCurrent", ctypes.byref(self._context))
        for event, flags in ((self._start, 0), (self._end, 0), (self._joined, DISABLE_TIMING)):
            driver.call("cuEventCreate", ctypes.byref(event), flags)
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
        ms = ctypes.c_float()
        driver.call("cuEventElapsedTime", ctypes.byref(ms), self._start, self._end)
        return output, ms.value

    def _record(self, event: ctypes.c_void_p) -> None:
        driver.call("cuCtxRecordEvent", self._context, self._joined)
        driver.call("cuStreamWaitEvent", None, self._joined, 0)
        driver.call("cuEventRecord", event, None)
