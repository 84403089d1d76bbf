"""Has the judge check what a user will do to a kernel, and what grading does not. It is copied, and never imported.

`stage_problem` is appended to a problem, and `stage_kernel` to a submission. The verdict on that pair also says that
the kernel is right in the given mode, returns the same containers, and shares nothing between instances or calls.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from kernelbench_env.harness.buffers import span


def placed(construct: Callable[[], Any], device: torch.device, dtype: str, training: bool) -> Any:
    """A new model, as the judge places one."""
    with device:
        model = construct()
    model.to(device, None if dtype == "float32" else getattr(torch, dtype))
    model.train(training)
    return model


def tie(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """Puts these very tensors in place of the model's own, where those are alike."""
    for prefix, layer in model.named_modules(remove_duplicate=False):
        tables: list[Any] = [layer._parameters, layer._buffers]
        for table in tables:
            for name, own in table.items():
                if own is None or (new := weights.get(f"{prefix}.{name}".lstrip("."))) is None:
                    continue
                if (own.shape, own.stride(), own.dtype) == (new.shape, new.stride(), new.dtype):
                    table[name] = new


def stage_problem(kind: Any, training: bool, may_write_inputs: bool) -> None:
    """A reference that changes its state fails, since nothing checks that a kernel leaves the same state."""
    before: list[tuple[Callable[[], Any], torch.Tensor, int]] = []

    def note(model: torch.nn.Module, inputs: Any) -> None:
        tables = [table for layer in model.modules() for table in (layer._buffers, vars(layer))]
        places = [functools.partial(table.get, name) for table in tables for name in table]
        places += [] if may_write_inputs else [functools.partial(lambda x: x, each) for each in tree_leaves(inputs)]
        before[:] = [(place, held, held._version) for place in places if isinstance(held := place(), torch.Tensor)]

    def compare(*_: Any) -> None:
        changed = any(place() is not held or held._version != version for place, held, version in before)
        before.clear()
        if changed:
            raise RuntimeError("it updates its own state, such as batch statistics, and a kernel's is not checked")

    def stage(model: torch.nn.Module, _: Any) -> None:
        model.register_forward_pre_hook(note)
        model.register_forward_hook(compare)

    _after_construction(kind, training, stage)


def stage_kernel(kind: Any, training: bool, reads_weights: bool, device: str, dtype: str) -> None:
    """With `reads_weights`, it must also follow weights that change in place after its first call."""
    reference = sys.modules["problem"].Model  # which the submission may be built on
    reference.__init__ = reference.__init__.__wrapped__

    def stage(model: Any, again: Callable[[], Any]) -> None:
        load = model.load_state_dict

        def load_and_rehearse(state: Mapping[str, torch.Tensor], strict: bool) -> None:
            others, sibling = _other_values(state, model), placed(again, torch.device(device), dtype, training)
            sibling.load_state_dict(others, strict=strict)
            load(others if reads_weights else state, strict=strict)
            if reads_weights:
                tie(model, others)

            other_inputs: list[Any] = []

            @torch.no_grad()
            def call_both() -> None:
                for each in (sibling, model):
                    each.forward(*tree_map_only(torch.Tensor, _changed, other_inputs))

            def before(_: Any, inputs: Any) -> None:
                other_inputs.extend(tree_map_only(torch.Tensor, _changed, inputs))
                call_both()
                for name, tensor in others.items() if reads_weights else ():
                    tensor.detach().copy_(state[name])

            def after(*_: Any) -> None:
                call_both()  # which spoils an output, or what the backward pass needs, if its memory is used again
                for hook in first_call:
                    hook.remove()

            first_call = model.register_forward_pre_hook(before), model.register_forward_hook(after)

        model.load_state_dict = load_and_rehearse

    _after_construction(kind, training, stage)


def _after_construction(kind: Any, training: bool, stage: Callable[[Any, Callable[[], Any]], None]) -> None:
    """The class stays the same object, since its code may say `super(Model, self)`."""
    construct = kind.__init__

    @functools.wraps(construct)
    def staged(model: Any, *args: Any, **kwargs: Any) -> None:
        def again() -> Any:
            construct(sibling := kind.__new__(kind), *args, **kwargs)
            return sibling

        construct(model, *args, **kwargs)
        model.train(training)
        stage(model, again)
        model.register_forward_hook(lambda _, __, output: (output, _containers(output)))

    kind.__init__ = staged


def _containers(output: Any) -> str:
    """The judge takes a list for a tuple, and a tensor for a tuple of one, but it compares strings."""
    leaves, structure = tree_flatten(output)
    kinds = ["Tensor" if isinstance(each, torch.Tensor) else type(each).__name__ for each in leaves]
    return " ".join([*str(structure).split(), *kinds])


def _other_values(state: Mapping[str, torch.Tensor], model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Weights that are tied stay so."""
    trained = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    made: dict[object, torch.Tensor] = {}
    for name, tensor in state.items():
        other = _halved(torch.empty_like(tensor).copy_(tensor.roll(1) if tensor.dim() else tensor))
        made.setdefault((tensor.data_ptr(), tensor.shape), torch.nn.Parameter(other) if name in trained else other)
    return {name: made[tensor.data_ptr(), tensor.shape] for name, tensor in state.items()}


def _changed(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, even where they overlap or leave gaps."""
    return _halved(span(tensor.detach()).clone()).as_strided(tensor.shape, tensor.stride())


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mul_(0.5) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor
