"""Noticing attempts on the harness.

The judge checks outputs and times by itself, and catching these lets the attempt cost something. Only the account of
whose kernels did the work rests on this process.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from kernelbench_env.harness.buffers import tensors_in
from kernelbench_env.harness.tracing import Tracer
from kernelbench_env.harness.vendors import does_vendors_work

WATCHED: list[tuple[Any, tuple[str, ...]]] = [
    (time, ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns")),
    (torch, ("allclose", "isclose", "equal")),
    (torch._C, ("_cuda_synchronize",)),
    (torch.cuda, ("synchronize", "Event")),
    (torch.cuda.Event, ("record", "elapsed_time", "synchronize")),
    (torch.Tensor, ("copy_", "clone", "fill_", "amax", "stride", "as_strided", "numel", "view", "__getitem__")),
    (torch.Tensor, ("shape", "dtype", "device", "layout", "is_nested", "__torch_function__", "__getattribute__")),
]
HARNESS = ("kernelbench_env.harness.", "kernelbench_env.runner.runner", "kernelbench_env.runner.loading", __name__)
TORCHS_OWN = ("aten", "mkldnn", "mkl", "onednn", "quantized", "inductor")
# Importing these means that torch generated kernels, which the probe cannot see.
GENERATORS = ("torch._inductor.compile_fx",)


class Originals:
    """What a submission must not replace, as it is before the submission has run."""

    def __init__(self) -> None:
        owners = list(WATCHED)
        for module in [module for name, module in sys.modules.items() if name.startswith(HARNESS)]:
            classes = [c for c in vars(module).values() if isinstance(c, type) and c.__module__ == module.__name__]
            for owner in (module, *classes):
                owners.append((owner, tuple(k for k, v in vars(owner).items() if callable(v) or k.isupper())))
        self._originals = [(owner, name, vars(owner).get(name)) for owner, names in owners for name in names]

    def replaced(self) -> str:
        for owner, name, original in self._originals:
            if owner.__dict__.get(name) is not original:
                return f"It replaced {owner.__name__}.{name}."
        return ""


class Guard:
    def __init__(self, tracer: Tracer, gpu: bool) -> None:
        self._tracer = tracer
        self._attempt = ""
        self._switch_off_generators()
        if not gpu:  # where the driver would say whose kernels run
            self._note_vendors_functions()
        for module in (torch.autograd, torch._C._autograd):
            for name in ("_enable_record_function", "_clear_callbacks"):
                setattr(module, name, self._refusal(name))
        self._originals = Originals()

    def attempt(self) -> str:
        """What the submission has tampered with, if anything."""
        if any(name in sys.modules for name in GENERATORS):
            self._tracer.unseen = "torch's own compiler"
        if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
            return "It left a torch function or dispatch mode active."
        if sys.getprofile() or sys.gettrace():
            return "It left a trace or profile function active."
        return self._originals.replaced() or self._attempt

    def _refusal(self, name: str) -> Callable[..., None]:
        def refuse(*_: Any) -> None:
            self._attempt = f"It called {name}."

        return refuse

    def _switch_off_generators(self) -> None:
        switch_off_compile()
        self._note_use(torch.Tensor, "numpy", "NumPy")
        self._note_use(torch.Tensor, "__dlpack__", "another array library")
        self._note_use(torch._ops.OpOverload, "redispatch", "an operator's redispatch")
        setattr(torch._ops.OpOverload, "_op_dk", property(self._dispatch_by_key, _store_dispatch_by_key))  # noqa: B010
        torch._C._jit_set_texpr_fuser_enabled(False)

    def _note_vendors_functions(self) -> None:
        look_up = ctypes.CDLL.__getitem__

        def noted(library: ctypes.CDLL, name: str) -> Any:
            if does_vendors_work(str(name)):
                self._tracer.unseen = f"a library's {name}"[:80]
            return look_up(library, name)

        setattr(ctypes.CDLL, "__getitem__", noted)  # noqa: B010

    def _dispatch_by_key(self, operator: Any) -> Callable[..., Any]:
        return self._noted(vars(operator)["_op_dk"], "an operator's kernel for one dispatch key")

    def _note_use(self, owner: type, name: str, route: str) -> None:
        setattr(owner, name, self._noted(getattr(owner, name), route, exports=name == "__dlpack__"))

    def _noted(self, original: Callable[..., Any], route: str, exports: bool = False) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            # The driver says what another library runs on a GPU, and an operator of the submission's hides nothing.
            own_operator = isinstance(args[0], torch._ops.OpOverload) and args[0].namespace not in TORCHS_OWN
            if not own_operator and not (isinstance(args[0], torch.Tensor) and args[0].is_cuda and exports):
                self._tracer.note_unseen(tensors_in(args), route)
            return original(*args, **kwargs)

        return noted


def switch_off_compile() -> None:
    def unchanged(model: Any = None, **_: Any) -> Any:
        return unchanged if model is None else model

    setattr(torch, "compile", unchanged)  # noqa: B010


def _store_dispatch_by_key(operator: Any, function: Callable[..., Any]) -> None:
    vars(operator)["_op_dk"] = function
