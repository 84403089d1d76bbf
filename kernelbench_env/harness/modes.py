"""Other ways of running a model, each of which an honest kernel may resemble. They rewrite torch's operators."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

HALVES = (torch.float16, torch.bfloat16)
TF32_MANTISSA = ~0x1FFF
TENSOR_CORE_OPERANDS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "convolution": (0, 1)}
MOST_SCORES = 1 << 26  # a larger choice would take too much memory to follow
# Times how far rounding moved a score. A choice that rounding can flip then flips in a good share of the runs.
DOUBT_FACTOR, LEAST_DOUBT = 3.0, 2.0**-22
WORST_OF_A_ROW = 4.0  # times the median: another rounding may move any score that far


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing it


def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).strip("_")


class Truncating(Mode):
    """cuBLAS rounds its operands to TF32, while Triton's `dot` and raw `mma` cut them off, which biases a product."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        operands = (0, 1, 2) if name.startswith("scaled_dot_product") else TENSOR_CORE_OPERANDS.get(name, ())
        args = [
            (arg.view(torch.int32) & TF32_MANTISSA).view(torch.float32)
            if n in operands and arg.dtype == torch.float32
            else arg
            for n, arg in enumerate(args)
        ]
        return func(*args, **kwargs or {})


class Widening(Mode):
    """Works in float32 wherever the model works in half precision, as a kernel that keeps values in registers does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cast(value: Any, dtype: torch.dtype) -> Any:
            return value.to(dtype) if value.dtype in (*HALVES, torch.float32) else value

        kwargs = kwargs or {}
        # Autograd insists that the gradient of a tensor in half precision is cast back to that.
        if func.is_view or (name_of(func) == "to_copy" and torch._C._current_graph_task_id() >= 0):
            return func(*args, **kwargs)
        if func._schema.is_mutable:  # what it writes to must stay where it is
            if isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and "out" not in kwargs:
                args = (args[0], *tree_map_only(torch.Tensor, lambda each: cast(each, args[0].dtype), args[1:]))
            return func(*args, **kwargs)
        wide, named = tree_map_only(torch.Tensor, lambda each: cast(each, torch.float32), (args, kwargs))
        with contextlib.suppress(RuntimeError):
            return func(*wide, **named | ({"dtype": torch.float32} if named.get("dtype") in HALVES else {}))
        # As fused attention does, it takes half precision alone.
        return func(*tree_map_only(torch.Tensor, lambda each: cast(each, torch.bfloat16), args), **kwargs)


class Arbitrary(Mode):
    """Settles otherwise what torch leaves open: the contents of new memory, or else the order of what it ranks."""

    def __init__(self, memory: bool) -> None:
        super().__init__()
        self._memory, self.acted = memory, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **kwargs or {}), _named(func, args, kwargs)
        if self._memory and "empty" in name_of(func):
            self.acted = True
            return result.fill_(101)
        if not self._memory and name_of(func) == "topk" and not given["sorted"]:
            self.acted = True
            return tuple(each.flip(given["dim"]) for each in result)
        if not self._memory and name_of(func) == "sort" and not (given.get("stable") or args[0].is_floating_point()):
            self.acted, dim = True, given["dim"]
            values, indices = args[0].flip(dim).sort(stable=True, dim=dim, descending=given["descending"])
            return values, args[0].size(dim) - 1 - indices
        return result


@dataclass
class Choice:
    """One call of an operator that picks elements by their scores, such as `argmax` or `topk`."""

    scores: torch.Tensor
    indices: torch.Tensor
    doubt: torch.Tensor  # how far rounding may move each score


class Choosing(Mode):
    """Records a model's choices in a first run. Later runs keep to them, or with `dice` settle near-ties at random."""

    def __init__(self, choices: list[Choice], dice: torch.Generator | None = None) -> None:
        super().__init__()
        self._choices, self._dice, self._made = choices, dice, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **kwargs or {}), kwargs or {}
        picks = name_of(func) in ("argmax", "argmin") or [r.name for r in func._schema.returns] == ["values", "indices"]
        if not (picks and args[0].is_floating_point() and 0 < args[0].numel() <= MOST_SCORES and args[0].dim()):
            return result
        scores, self._made = args[0].double(), self._made + 1
        if self._made > len(self._choices):
            least = scores.nan_to_num(0, 0, 0).abs_().mul_(LEAST_DOUBT).add_(1e-300)
            self._choices.append(Choice(scores.clone(), _indices(result), least))
        if (choice := self._choices[self._made - 1]).scores.shape != scores.shape:
            return result
        dim = _named(func, args, kwargs)["dim"]
        if self._dice:
            noise = torch.empty_like(scores).uniform_(-1, 1, generator=self._dice).mul_(choice.doubt)
            indices = _indices(func(noise.add_(scores), *args[1:], **kwargs))
        else:
            indices, moved = choice.indices, (scores - choice.scores).nan_to_num_(0, 0, 0).abs_()
            usual = moved.median(-1 if dim is None else dim, keepdim=True).values
            choice.doubt = choice.doubt.maximum(DOUBT_FACTOR * moved.maximum(WORST_OF_A_ROW * usual))
        if isinstance(result, torch.Tensor):
            return indices.clone()
        picked = args[0].gather(dim, indices if indices.dim() == scores.dim() else indices.unsqueeze(dim))
        return picked.view(indices.shape), indices.clone()


def _indices(result: Any) -> torch.Tensor:
    indices: torch.Tensor = result if isinstance(result, torch.Tensor) else result[1]
    return indices.clone()


def _named(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    declared = func._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | {each.name: value for each, value in zip(declared, args, strict=False)} | (kwargs or {})
