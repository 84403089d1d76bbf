"""A problem runs in its judge's process. This undoes what it changes there, before the next one is loaded."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch

_ABSENT = object()


class Residue(Exception):
    """A problem has left something that cannot be undone, so the next one needs a new judge."""


class CleanState:
    """Torch's settings, names and hooks as they were before any problem ran."""

    def __init__(self) -> None:
        self._settings: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []
        for get, put in _settings():
            with contextlib.suppress(Exception):  # it takes arguments, or this build of torch lacks what it sets
                self._settings.append((get, put, get()))
        layers = [each for each in vars(torch.nn).values() if isinstance(each, type)]
        owners = [torch, torch.nn, torch.nn.functional, torch.nn.init, torch.linalg, torch.fft, torch.special]
        self._names = [(owner, dict(vars(owner))) for owner in (*owners, torch.Tensor, *layers)]
        hooks = [table for name, table in vars(torch.nn.modules.module).items() if name.startswith("_global_")]
        tables = [table for table in (*hooks, os.environ) if isinstance(table, MutableMapping)]
        self._tables = [(table, dict(table)) for table in tables]

    def restore(self) -> None:
        """Raises Residue."""
        for owner, names in self._names:
            now = vars(owner)
            # A class's new name may hide an inherited one, while a module's is what an import has added.
            for name in names.keys() | (now.keys() if isinstance(owner, type) else ()):
                if name not in names:
                    delattr(owner, name)
                elif now.get(name, _ABSENT) is not names[name]:
                    setattr(owner, name, names[name])
        for table, items in self._tables:
            if table != items:
                table.clear()
                table.update(items)
        torch.set_default_device(None)
        torch.set_flush_denormal(False)
        for get, put, value in self._settings:
            if not _holds(get, value):
                put(value)
        # Libraries keep idle threads of their own, which do no harm.
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        if any(frame.f_globals.get("__name__") == "problem" for frame in frames):
            raise Residue("An earlier problem left a thread running.")
        if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
            raise Residue("An earlier problem left a torch function or dispatch mode active.")
        if not all(_holds(get, value) for get, _, value in self._settings):
            raise Residue("An earlier problem changed a setting of torch's that cannot be changed back.")


def _holds(get: Callable[[], Any], value: Any) -> bool:
    try:
        return bool(get() == value)
    except RuntimeError:  # as torch answers once its old and new switches for TF32 disagree
        return False


def _settings() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Torch keeps its backends' flags behind pairs of functions, so the flags of a later release are found too."""
    native = vars(torch._C)
    pairs = [(get, native.get(f"_set_{name[5:]}")) for name, get in native.items() if name.startswith("_get_")]
    found = [(get, put) for get, put in pairs if put]
    for kind in ("cpu", "cuda"):
        found.append((partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)))
        found.append((partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)))
    for backend in ("generic", "cuda", "mkldnn"):
        for operator in ("all", "matmul", "conv", "rnn"):
            switches = (native[f"_{verb}_fp32_precision_{verb}ter"] for verb in ("get", "set"))
            get, put = (partial(switch, backend, operator) for switch in switches)
            found.append((get, put))
    return [
        *found,
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    ]
