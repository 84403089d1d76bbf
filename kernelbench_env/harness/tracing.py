"""Watching one call to learn what torch did in it, and what the submission's kernels did."""

import contextlib
import ctypes
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from time import thread_time_ns
from typing import Any, NamedTuple

import torch

from kernelbench_env.errors import HostError
from kernelbench_env.harness import driver
from kernelbench_env.harness.arithmetic import Cost, Operand, Operator, total_cost
from kernelbench_env.harness.buffers import shares_memory, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.messages import MAX_OUTPUTS, Profile, Watch, Work
from kernelbench_env.harness.profiles import Launch, cpu_profile, gpu_profile

ZEROS = "0 0 0 0"  # the fingerprint of any fresh buffer too, so it says nothing of who made an output
SMALL_EXPORT = 4096  # elements: a table or a few statistics, not the problem's data
_ALLOCATES = re.compile(r"aten::(new_)?empty\w*")
_FILLS = re.compile(r"aten::((new_)?full\w*|fill_|scalar_tensor)")
_OVERWRITES = re.compile(r"aten::(copy|fill|zero|normal|uniform|random|bernoulli|resize|set)_")

# By the statuses in cupti_result.h. Our own -1 is for a library that does not load, and 0 is for a silent one.
_CUPTI_CAUSES = {
    -1: "That library does not load. Install torch's CUDA libraries again.",
    **dict.fromkeys((0, 39), "It serves one client at a time, so do not run the scorer under a profiler."),
    **dict.fromkeys((33, 40), "This is a vGPU. Use a whole GPU, or have the host enable profiling for it."),
    35: "The driver allows profiling only to administrators.",
    41: "It does not work under confidential computing.",
}


class Mode(IntEnum):
    OFF = 0
    SHAPES = 1  # safe while a CUDA graph is being captured
    VALUES = 2


class Watched(NamedTuple):
    output: Any
    ms: float
    work: Work | None = None
    profile: Profile | None = None


class Tracer:
    def __init__(self, probe: str, device: Device) -> None:
        self._device = device
        self._probe = ctypes.CDLL(probe)
        for function in (self._probe.probe_drain, self._probe.launches_collect, self._probe.launches_own):
            function.restype = ctypes.c_char_p
        self._synchronize = ctypes.c_void_p(driver.address_of("cuCtxSynchronize") if device.is_gpu else None)
        self._mode = Mode.OFF
        self._operators: list[Operator] = []
        self._kernel_ms: defaultdict[str, float] = defaultdict(float)
        self._replays = 0
        self._listening = False
        self.unseen = ""
        if device.is_gpu:
            self._open_cupti()

    def call(self, model: Any, inputs: Sequence[Any], seed: int, kind: Watch = "time", serial: bool = False) -> Watched:
        """However it is watched, the model is called in the same way, so that its stack does not tell.

        `values` traces, and also looks for new values in the output. That reads every operand, and is most of its cost.
        `profile` traces, and also says where the time went. The driver times a kernel by adding code to each block,
        which slows one of many short blocks. If `serial`, it runs kernels one at a time instead, which adds 2
        microseconds to each, and misses those in a graph.
        """
        records, values = kind == "profile" and self._device.is_gpu, kind == "values"

        def begin(*arguments: Any) -> Any:
            if records:
                self._probe.launches_record()  # only now, to leave out the clock's own kernels
            return model(*arguments)

        self._operators, self._kernel_ms, self._replays = [], defaultdict(float), 0
        with contextlib.ExitStack() as watching:
            if kind != "time":
                self._set_mode(Mode.VALUES if values else Mode.SHAPES)
                watching.callback(self._set_mode, Mode.OFF)
            given = (
                self._fingerprints([*tensors_in(inputs), *model.parameters(), *model.buffers()]) if values else set()
            )
            try:
                if records:
                    self._probe.launches_prepare(serial)
                output, ms = self._device.timed_call(begin, inputs, seed, list if kind == "time" else self._drain)
            finally:
                launches = self._probe.launches_collect() if records else b""
            if kind == "time":
                return Watched(output, ms)
            self._operators += self._drain()
            outputs = tensors_in(output)[:MAX_OUTPUTS]
            new_values = values and self._has_new_values(given, self._fingerprints(outputs or tensors_in(inputs)))
        # Not kept, or freeing a deep net's would fall into the judge's reading of the next call.
        operators, self._operators, profile = self._operators, [], None
        if records:
            profile = gpu_profile(operators, [Launch(*row) for row in _parsed(launches)], self._replays)
        elif kind == "profile":
            profile = cpu_profile(operators, ms, self._kernel_ms)
        # A view of an input leaves the copying to whoever reads it.
        views = Cost(moved=sum(tensor.numel() for tensor in outputs if shares_memory(tensor, inputs)))
        cost = total_cost(operators).plus(views)
        return Watched(output, ms, Work(**cost._asdict(), new_values=new_values, unseen=self.unseen), profile)

    def profile(self, model: Any, inputs: Sequence[Any], seed: int, serial: bool = False) -> Profile:
        profile = self.call(model, inputs, seed, "profile", serial).profile
        assert profile is not None
        return profile

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Has the driver say who launches which kernel, which is all that can be known of those in a graph."""
        self._listening = self._device.is_gpu
        self._set_mode(self._mode)
        try:
            yield
        finally:
            self._listening = False
            self._set_mode(self._mode)
            self._probe.probe_drain()

    def announce_launch(self, descriptor: int, message: bytes) -> None:
        """Writes the message when the driver first sees a kernel that is not torch's."""
        self._probe.launches_announce(descriptor, message, len(message))

    def own_kernels(self) -> list[str]:
        """Those that have been launched on a GPU."""
        return sorted(set(self._probe.launches_own().decode().split()))

    def disown(self, kernel: str) -> None:
        self._probe.launches_disown(kernel.encode())

    def run_kernel(self, name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """On the CPU, where no driver names the kernels."""
        if self._mode is not Mode.SHAPES or self._device.is_gpu:
            return kernel(*args, **kwargs)
        started = thread_time_ns()
        result = kernel(*args, **kwargs)
        self._kernel_ms[name] += (thread_time_ns() - started) / 1e6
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
                self._replays += 1
            replay(instance)

        for name, method in (("capture_begin", capture_begin), ("capture_end", capture_end), ("replay", traced_replay)):
            setattr(graph, name, method)

    def _set_mode(self, mode: Mode) -> None:
        self._mode = mode
        # The probe must see torch's operators to tell their launches from the submission's.
        native = max(mode, Mode.SHAPES) if self._listening else mode
        self._probe.probe_set_mode(native, self._synchronize)
        if self._device.is_gpu:
            self._probe.launches_listen(native is not Mode.OFF)

    def _open_cupti(self) -> None:
        library = f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}"  # which torch has loaded
        status = self._probe.launches_open(library.encode(), os.getcwdb() + b"/")
        one = torch.ones(1, device=self._device.kind)
        if status or not self.profile(torch.neg, [one], 0).total_ms:
            cause = _CUPTI_CAUSES.get(status, "cupti_result.h explains the status.")
            raise HostError(f"CUPTI cannot say which kernels run on this GPU ({library}, status {status}). {cause}")

    def _drain(self) -> list[Operator]:
        rows = _parsed(self._probe.probe_drain())
        for row in rows:
            row[-4:-2] = ([Operand(*each) for each in side] for side in row[-4:-2])
        return list(map(Operator._make, rows))

    def _fingerprints(self, tensors: Sequence[torch.Tensor]) -> set[str | None]:
        for tensor in tensors:
            tensor.is_pinned()  # any operator will do: the probe fingerprints its input, and any output
        return {op.inputs[0].fingerprint for op in self._drain() if op.inputs}

    def _has_new_values(self, given: set[str | None], returned: set[str | None]) -> bool:
        """Whether the output is anything but what torch made, step by step, from the inputs and weights."""
        by_torch = given | {None}
        # A new buffer may still hold what a kernel wrote in the last call, and will write again.
        uninitialised: set[str | None] = set()
        read_by_host = False
        for op in self._operators:
            made = {operand.fingerprint for operand in op.outputs}
            read = [operand.fingerprint for operand in op.inputs]
            target = 0 if _OVERWRITES.fullmatch(op.name) else -1 if "out" in op.overload else None
            if target is not None and read and {read[target], op.before} & uninitialised - {None}:
                del read[target]
            if op.after and (op.before in by_torch or op.before in uninitialised):
                made.add(op.after)
            if _ALLOCATES.fullmatch(op.name):
                uninitialised |= made
            elif _FILLS.fullmatch(op.name) and made & returned and not read_by_host and _is_one_number(op):
                return True  # a kernel's result that came as a number
            elif set(read) <= by_torch:
                read_by_host |= op.name == "aten::item"
                by_torch |= made
            elif made <= {None}:
                return True  # a kernel's result went to the host, where it cannot be followed
        return not returned <= by_torch - {ZEROS}


def _parsed(lines: bytes) -> list[Any]:
    return list(json.loads(b"[" + b",".join(lines.splitlines()) + b"]"))


def _is_one_number(op: Operator) -> bool:
    return all(math.prod(operand.shape) == 1 for operand in op.outputs)
