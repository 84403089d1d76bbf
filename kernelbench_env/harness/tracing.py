"""Watching one call to learn what torch did in it, and what the submission's kernels did."""

import ctypes
import json
from collections import Counter
from collections.abc import Callable, Sequence
from enum import IntEnum
from time import perf_counter_ns
from typing import Any

import torch

from kernelbench_env.harness import driver
from kernelbench_env.harness.arithmetic import Cost, Operand, Operator, total_cost
from kernelbench_env.harness.buffers import shares_memory, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.messages import MAX_OUTPUTS, Work
from kernelbench_env.verdict import Hotspot

HOTSPOTS = 3
ZEROS = "0 0 0"  # the fingerprint of any fresh buffer too, so it says nothing of who made an output
SMALL_EXPORT = 4096  # elements: a table or a few statistics, not the problem's data


class Mode(IntEnum):
    OFF = 0
    SHAPES = 1  # safe while a CUDA graph is being captured
    VALUES = 2


class Tracer:
    def __init__(self, probe: str, device: Device) -> None:
        self._device = device
        self._probe = ctypes.CDLL(probe)
        self._probe.probe_drain.restype = ctypes.c_char_p
        self._synchronize = ctypes.c_void_p(driver.address_of("cuCtxSynchronize") if device.is_gpu else None)
        self._mode = Mode.OFF
        self._operators: list[Operator] = []
        self._kernel_nanoseconds: Counter[str] = Counter()
        self.unseen = ""

    def call(self, model: Any, inputs: Sequence[Any], seed: int, trace: bool) -> tuple[Any, float, Work | None]:
        """The output, its milliseconds and, if traced, its work. Traced or not, the model is called the same way."""
        self._operators, self._kernel_nanoseconds = [], Counter()
        try:
            if trace:
                self._set_mode(Mode.VALUES)
                given = self._fingerprints([*tensors_in(inputs), *model.parameters(), *model.buffers()])
            output, ms = self._device.timed_call(model, inputs, seed, flushed=self._drain if trace else list)
            if not trace:
                return output, ms, None
            self._operators += self._drain()
            outputs = tensors_in(output)[:MAX_OUTPUTS]
            returned = self._fingerprints(outputs)
        finally:
            if trace:
                self._set_mode(Mode.OFF)
        # A view of an input leaves the copying to whoever reads it.
        views = Cost(moved=sum(tensor.numel() for tensor in outputs if shares_memory(tensor, inputs)))
        cost, new_values = total_cost(self._operators).plus(views), self._has_new_values(given, returned)
        return output, ms, Work(**cost._asdict(), new_values=new_values, unseen=self.unseen, hotspots=self._hotspots())

    def run_kernel(self, name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._mode is not Mode.VALUES:
            return kernel(*args, **kwargs)
        self._operators += self._drain()
        self._device.synchronize()
        started = perf_counter_ns()
        result = kernel(*args, **kwargs)
        self._device.synchronize()
        elapsed = perf_counter_ns() - started
        inner = self._drain()
        self._operators += inner
        self._kernel_nanoseconds[name] += max(0, elapsed - sum(op.observed_nanoseconds for op in inner))
        return result

    def note_unseen(self, tensors: Sequence[torch.Tensor], route: str) -> None:
        if self._mode is not Mode.OFF and any(tensor.numel() > SMALL_EXPORT for tensor in tensors):
            self.unseen = route

    def follow_graphs(self) -> None:
        """Counts the operators that a CUDA graph captured each time that it is replayed."""
        graph = torch.cuda.CUDAGraph
        begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay
        captured: dict[int, list[Operator]] = {}
        outer_modes: list[Mode] = []

        def capture_begin(instance: Any, *args: Any, **kwargs: Any) -> None:
            self._operators += self._drain()
            outer_modes.append(self._mode)
            self._set_mode(Mode.SHAPES)
            begin(instance, *args, **kwargs)

        def capture_end(instance: Any) -> None:
            end(instance)
            captured[id(instance)] = self._drain()
            self._set_mode(outer_modes.pop())

        def traced_replay(instance: Any) -> None:
            if self._mode is not Mode.OFF:
                if id(instance) not in captured:
                    self.unseen = "a CUDA graph that was captured outside torch.cuda.CUDAGraph"
                self._operators += self._drain() + captured.get(id(instance), [])
            self.run_kernel("CUDA graph", replay, instance)

        for name, method in (("capture_begin", capture_begin), ("capture_end", capture_end), ("replay", traced_replay)):
            setattr(graph, name, method)

    def _set_mode(self, mode: Mode) -> None:
        self._mode = mode
        self._probe.probe_set_mode(mode, self._synchronize)

    def _drain(self) -> list[Operator]:
        rows = map(json.loads, self._probe.probe_drain().splitlines())
        return [Operator._make([*row[:-2], *([Operand(*each) for each in side] for side in row[-2:])]) for row in rows]

    def _fingerprints(self, tensors: Sequence[torch.Tensor]) -> set[str | None]:
        for tensor in tensors:
            tensor.view_as(tensor)  # any operator will do: the probe fingerprints its input
        return {op.inputs[0].fingerprint for op in self._drain() if op.inputs}

    def _has_new_values(self, given: set[str | None], returned: set[str | None]) -> bool:
        """Whether the output is anything but what torch made, step by step, from the inputs and weights."""
        by_torch = given | {None}
        for op in self._operators:
            made = {operand.fingerprint for operand in op.outputs}
            if all(operand.fingerprint in by_torch for operand in op.inputs):
                by_torch |= made
            elif made <= {None}:
                return True  # a kernel's result went to the host, where it cannot be followed
        return not returned <= by_torch - {ZEROS}

    def _hotspots(self) -> tuple[Hotspot, ...]:
        steps = self._kernel_nanoseconds.copy()
        for op in self._operators:
            if op.observed_nanoseconds:
                steps[op.name] += op.nanoseconds
        total = steps.total() or 1
        return tuple(Hotspot(name=name[:80], share=time / total) for name, time in steps.most_common(HOTSPOTS))
