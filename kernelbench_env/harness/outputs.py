"""What `forward` returns, as a form and a list of values, so that both models' outputs can be set side by side."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy
import torch

MAX_DEPTH = 16
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Unsupported(Exception):
    """Its message is the name of a type that cannot be compared."""


class Output(NamedTuple):
    form: str  # such as {'loss': number, 'parts': (tensor, None)}
    values: list[torch.Tensor]


def flatten(output: Any, device: str) -> Output:
    """Tuples and lists are alike, as are dicts and dataclasses, in any order. Numbers become tensors."""
    values: list[torch.Tensor] = []
    form = _form(output, values, device, 0)
    return Output("tensor" if form == "(tensor)" else form, values)


def _form(value: Any, values: list[torch.Tensor], device: str, depth: int) -> str:
    """Not a closure: one that calls itself is a cycle, which would keep gigabytes alive until the collector ran."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        values.append(value)
        return "tensor"
    if issubclass(kind, numpy.generic):
        value = numpy.generic.item(value)
        kind = type(value)
    if kind in _NUMBERS:
        values.append(torch.tensor(value, dtype=_NUMBERS[kind], device=device))
        return kind.__name__
    if value is None or kind is str:
        return repr(value)
    if depth < MAX_DEPTH:
        inner = functools.partial(_form, values=values, device=device, depth=depth + 1)
        # The containers' own methods are used, since a subclass's could do work after the clock has stopped.
        if issubclass(kind, tuple | list):
            items = (tuple if issubclass(kind, tuple) else list).__iter__(value)
            return f"({', '.join(map(inner, items))})"
        members = value if issubclass(kind, dict) else vars(value) if dataclasses.is_dataclass(kind) else None
        if members is not None and all(type(key) in (str, int) for key in dict.keys(members)):
            named = sorted(dict.items(members), key=lambda item: repr(item[0]))
            return "{" + ", ".join(f"{key!r}: {inner(item)}" for key, item in named) + "}"
    raise Unsupported(kind.__name__)
