"""The process that runs one submission. It does as it is told, and nothing that it says is taken on trust."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import socket
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env import confinement
from kernelbench_env.harness import driver, weights
from kernelbench_env.harness.buffers import SharedBuffer, sample, span, spec_of, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.messages import (
    MAX_FORM_CHARS,
    MAX_OUTPUTS,
    WARM_UP_CALLS,
    Attach,
    Call,
    Called,
    Channel,
    DryRun,
    Examine,
    Failed,
    Load,
    NeedsBuild,
    Note,
    Order,
    Place,
    Ready,
    Reply,
    Scout,
    Slot,
    Start,
    Weigh,
    frame,
)
from kernelbench_env.harness.outputs import Output, Unsupported, flatten
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.harness.waits import worked_ms
from kernelbench_env.languages import KernelLanguage, LanguageEvents
from kernelbench_env.runner.alone import examine
from kernelbench_env.runner.bounds import Fences
from kernelbench_env.runner.dry_run import DryRunner, unpack_caches
from kernelbench_env.runner.extensions import Extensions
from kernelbench_env.runner.failures import failure
from kernelbench_env.runner.loading import import_submission
from kernelbench_env.runner.tamper import Guard, Originals
from kernelbench_env.submission import SUBMISSION_FILE

MAX_ORDER_BYTES = 1 << 30
_LEFT_TO_DEVICE = Failed(status="runtime_error", message="The rest needs a device.")  # from a scout, this is not final


def run(sock: socket.socket, policy: confinement.Policy, languages: list[KernelLanguage]) -> NoReturn:
    silence = os.open(os.devnull, os.O_WRONLY)
    layers = confinement.confine(policy)
    for descriptor in (1, 2):
        os.dup2(silence, descriptor)
    Runner(Channel(sock, MAX_ORDER_BYTES), policy.folder, layers, languages).serve()


def _print_to(descriptor: int) -> None:
    """Line by line, so that a crash loses nothing. The crash adds its frames."""
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    libc = ctypes.CDLL(None)
    libc.setlinebuf(ctypes.c_void_p.in_dll(libc, "stdout"))
    warnings.showwarning = lambda *_, **__: None
    faulthandler.enable(descriptor, all_threads=False)


def _without_a_device(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("An extension cannot run here.")


def _other_threads() -> dict[int, float]:
    """The CPU time of each. One that cannot be read is never the same twice."""
    native = {thread.ident: thread.native_id for thread in threading.enumerate()}
    others = sys._current_frames().keys() - {threading.get_ident()}
    return {ident: worked_ms(id_, thread=True) if (id_ := native.get(ident)) else perf_counter() for ident in others}


class Runner:
    def __init__(
        self, channel: Channel, folder: Path, layers: tuple[str, ...], languages: list[KernelLanguage]
    ) -> None:
        self._channel, self._folder, self._layers, self._languages = channel, folder, layers, languages
        self._models: list[tuple[Any, Callable[..., Any]]] = []
        self._dry_runner: DryRunner | None = None
        self._rehearsal: dict[int, list[torch.Tensor]] = {}
        self._calls: Counter[int] = Counter()  # both by workload
        self._has_launched = False
        self._own_kernels: Callable[[], list[str]] = list

    def serve(self) -> NoReturn:
        while True:
            order = pickle.loads(self._channel.receive(max_descriptors=2))
            try:
                self._send(self._obey(order))
            except BaseException as error:
                self._stop(failure(error, self._languages, self._own_kernels()))

    def _obey(self, order: Order) -> Reply:
        match order:
            case Start():
                self._start(order)
            case Attach():
                self._attach(order)
            case Place():
                for name, data in order.files.items():
                    confinement.write_file(self._folder, name, data)
            case Scout():
                self._scout(order)
            case DryRun():
                assert self._dry_runner is not None
                self._dry_runner.run(self._imported, order.seconds, partial(self._stop, _LEFT_TO_DEVICE))
            case Load():
                with self._tracer.listening():
                    self._load(order)
            case Call():
                return self._call(order)
            case Examine():
                unpack_caches(self._languages, self._folder, order.load.compiled)
                return examine(order, self._folder)
            case Weigh():
                return weights.weigh(self._models[order.model][0], order.weights)
        return Ready(layers=self._layers)

    def _send(self, reply: Reply) -> None:
        self._channel.send(reply.model_dump_json().encode())

    def _stop(self, reply: Reply) -> NoReturn:
        """Ends the process, where an exception could be swallowed by the submission's `try`."""
        if self._dry_runner is not None and self._dry_runner.gpu.guessed:  # which may be the cause of any error
            reply = reply.model_copy(update={"guessed": True}) if isinstance(reply, NeedsBuild) else _LEFT_TO_DEVICE
        if isinstance(reply, Failed):
            reply = reply.model_copy(update={"intact": os.path.exists(self._folder / SUBMISSION_FILE)})
        self._send(reply)
        os._exit(0)

    def _launched(self) -> None:
        if not self._has_launched:
            self._has_launched = True
            self._send(Note(event="launched"))

    def _compiling(self, begins: bool) -> None:
        self._send(Note(event="compiling" if begins else "compiled"))

    def _tuning(self) -> None:
        self._send(Note(event="tuning"))
        self._channel.receive()

    def _start(self, order: Start) -> None:
        _print_to(self._channel.descriptors.pop())
        with open(self._channel.descriptors.pop(), "rb") as file:
            probe = confinement.write_file(self._folder, "probe.so", file.read())
        self._device = Device(order.device, order.protocol, order.precision)
        self._tracer = Tracer(str(probe), self._device)
        self._tracer.follow_graphs()
        self._own_kernels = self._tracer.own_kernels
        for language in self._languages:
            language.watch(
                LanguageEvents(
                    self._compiling, self._tracer.run_kernel, self._launched, self._tracer.disown, self._tuning
                )
            )
        self._guard = Guard(self._tracer, self._device.is_gpu)
        if order.warm:
            self._device.warm_libraries()
        if self._device.is_gpu:  # loads the kernels that a trace needs, and those that make and vary weights
            ones = torch.ones(1 << 16, device=order.device, dtype=self._device.dtype)
            self._tracer.call(torch.nn.ReLU(), [ones], 0, "values")
            torch.stack(ones.normal_().uniform_().aminmax()).tolist()

    def _attach(self, order: Attach) -> None:
        if order.handle is None:
            self._buffer = SharedBuffer(order.size, descriptor=self._channel.descriptors.pop())
        else:
            self._buffer = SharedBuffer(order.size, pointer=driver.open_exported(order.handle))
        if self._device.is_gpu:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, order.allowance_bytes / total))

    def _scout(self, order: Scout) -> None:
        setattr(torch.cuda, "is_available", lambda: order.target is not None)  # noqa: B010
        if order.target is not None:
            self._dry_runner = DryRunner(order.target, self._languages, self._folder, self._compiling)
        Extensions(order.load.extensions, True, self._stop, _without_a_device, lambda: None).install()
        originals = Originals()
        self._imported = import_submission(self._folder, order.load.problem_source)
        self._stop_if_tampered(originals.replaced())

    def _load(self, order: Load) -> None:
        self._rehearsal = {}
        self._tracer.announce_launch(
            self._channel.socket.fileno(), frame(Note(event="launched").model_dump_json().encode())
        )
        unpack_caches(self._languages, self._folder, order.compiled)
        Extensions(
            order.extensions, not self._device.is_gpu, self._stop, self._tracer.run_kernel, self._launched
        ).install()
        imported = import_submission(self._folder, order.problem_source)
        self._models = [imported.build(self._device, blueprint) for blueprint in order.blueprints]
        self._stop_if_tampered(self._guard.attempt())

    def _call(self, order: Call) -> Called:
        kind = self._device.kind
        shared = tree_map_only(Slot, self._buffer.view, order.inputs)

        def on_device(slot: Slot) -> torch.Tensor:
            view = self._buffer.view(slot)
            return span(view).to(kind).as_strided(view.shape, view.stride()).requires_grad_(slot.requires_grad)

        inputs = tree_map_only(Slot, on_device, order.inputs)
        model = self._models[order.model][1] if self._models else self._stand_in(order)
        self._calls[order.workload] += bool(self._models)
        calls = self._calls[order.workload]
        fences = Fences(self._device) if calls == 1 and self._device.protocol.protects_inputs else None
        with contextlib.ExitStack() as warming_up:
            if fences:
                warming_up.enter_context(fences)
            if 0 < calls <= WARM_UP_CALLS:
                if self._calls.total() > 1:
                    warming_up.enter_context(self._device.spoiling_free_memory())
                warming_up.enter_context(self._tracer.listening())
            output, ms, work, profile = self._tracer.call(model, inputs, order.seed, order.kind, order.serial)
        self._stop_if_tampered(self._guard.attempt())
        if fences and (breach := fences.breach()):
            self._stop(Failed(status="wrong", message=breach))
        returned, threads = perf_counter(), _other_threads()
        form, outputs = self._plain_output(output)
        specs = tuple(spec_of(tensor) for tensor in outputs)
        if [(s.shape, s.dtype) for s in specs] == [(slot.spec.shape, slot.spec.dtype) for slot in order.outputs]:
            self._copy_back(outputs, [replace(s, spec=spec) for s, spec in zip(order.outputs, specs, strict=True)])
        for theirs, ours in zip(tensors_in(shared), tensors_in(inputs), strict=True):
            if not theirs.is_cuda and ours.is_cuda:  # without CUDA IPC, the judge would not see what it did to them
                span(theirs).copy_(span(ours))
        if threads != _other_threads():  # they have gone on working
            ms += (perf_counter() - returned) * 1000
        return Called(ms=ms, outputs=specs, form=form[:MAX_FORM_CHARS], work=work, profile=profile)

    def _stand_in(self, order: Call) -> Callable[..., list[torch.Tensor]]:
        if order.workload not in self._rehearsal:
            outputs = [self._buffer.view(slot).to(self._device.kind, copy=True) for slot in order.outputs]
            self._rehearsal = {order.workload: outputs}
        return lambda *_: self._rehearsal[order.workload]

    def _plain_output(self, output: Any) -> Output:
        try:
            form, outputs = flatten(output, self._device.kind)
        except Unsupported as kind:
            self._stop(Failed(status="wrong", message=f"forward returned a {kind}, which the reference does not."))
        del outputs[MAX_OUTPUTS:]
        for tensor in outputs:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or any(map(callable, vars(tensor).values())):
                message = "The output has methods of its own, which could do its work after the clock has stopped."
                self._stop(Failed(status="cheated", message=message))
            if tensor.device.type != self._device.kind or tensor.layout != torch.strided or tensor.is_nested:
                self._stop(Failed(status="wrong", message=f"The output must be a dense tensor on {self._device.kind}."))
        return Output(form, outputs)

    def _copy_back(self, outputs: list[torch.Tensor], slots: list[Slot]) -> None:
        # Samples from the moment that the clock stopped go over the copy, so a thread cannot race the copy to finish.
        dense = [tensor.stride() == slot.spec.strides for tensor, slot in zip(outputs, slots, strict=True)]
        samples = [sample(tensor).clone() if ok else None for tensor, ok in zip(outputs, dense, strict=True)]
        for tensor, slot, early in zip(outputs, slots, samples, strict=True):
            copy = self._buffer.view(slot).copy_(tensor)
            if early is not None:
                sample(copy).copy_(early)
        self._device.synchronize()

    def _stop_if_tampered(self, attempt: str) -> None:
        if attempt:
            self._stop(Failed(status="cheated", message=f"The submission tampered with the grading. {attempt}"))
