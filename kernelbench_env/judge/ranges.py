"""Which of a problem's random draws have a range that means something, and so must be left as they are drawn.

Those are the draws from which it makes integers or a mask, such as lengths; those that it moves off zero, as a decay
is; and those behind an input that its author has marked, by `tensor.as_drawn = True`.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelbench_env.harness.buffers import span, tensors_in

# Each with the names of its arguments for where the values start, and how far they reach.
DRAWS: dict[Any, tuple[str, ...]] = dict.fromkeys((torch.rand, torch.randn, torch.rand_like, torch.randn_like), ())
DRAWS |= {torch.Tensor.uniform_: ("from", "to"), torch.Tensor.normal_: ("mean", "std"), torch.normal: ("mean", "std")}
DRAWS |= {torch.nn.init.uniform_: ("a", "b"), torch.nn.init.normal_: ("mean", "std")}
_SHIFTS = ("add", "sub", "radd", "rsub", "iadd", "isub")
OFF_CENTRE = 0.25  # standard deviations. Less is only a way of making signed inputs, as in `2 * rand - 1`.


def offset_and_scale(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    given = dict(zip(DRAWS[func], args if func is torch.normal else args[1:], strict=False)) | kwargs
    return (given.get(DRAWS[func][0], 0), given.get(DRAWS[func][1], 1)) if DRAWS[func] else (0, 1)


class Origins(TorchFunctionMode):
    """Follows each draw, by its number, into the tensors that are made from it."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self._offset: set[int] = set()

    def as_drawn(self, inputs: Any) -> frozenset[int]:
        kept = [
            each
            for each in tensors_in(inputs)
            if is_marked(each) or not (each.is_floating_point() or each.is_complex())
        ]
        return frozenset(self._offset | _origins(kept))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, origins = func(*args, **kwargs or {}), _origins((args, kwargs))
        name = getattr(func, "__name__", "").strip("_")
        if func in DRAWS:
            origins, self._count = {self._count}, self._count + 1
            has_offset = any(map(torch.is_tensor, given := offset_and_scale(func, args, kwargs or {}))) or given[0]
        else:
            has_offset = name in _SHIFTS and any(type(arg) in (int, float) for arg in args)
        if has_offset and origins and result.is_floating_point() and _is_off_centre(result):
            self._offset |= origins
        for tensor in tensors_in(args[0] if name == "setitem" else result):
            vars(tensor)["origins"] = origins
        return result


def is_marked(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "as_drawn", False))


def _is_off_centre(tensor: torch.Tensor) -> bool:
    deviation, mean = torch.std_mean(span(tensor.detach())[: 1 << 20].double(), correction=0)
    return bool(abs(mean) > OFF_CENTRE * deviation)


def _origins(value: Any) -> set[int]:
    return {number for tensor in tensors_in(value) for number in vars(tensor).get("origins", ())}
