"""A call that is forward and backward. The rest of the judge sees it as a model with more inputs and outputs."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelbench_env.harness.buffers import tensors_in
from kernelbench_env.harness.outputs import flatten


class Misfit(Exception):
    """A submission cannot give the gradients that the reference does. The message is its feedback."""


class Backward(torch.nn.Module):
    """Its last argument holds an upstream gradient, or None, for each output.

    It returns the output, and the gradients of the inputs that require them and then of `trained`.
    """

    def __init__(self, model: Any, trained: Sequence[torch.Tensor], device: str) -> None:
        super().__init__()
        self.model, self._trained, self._device = model, tuple(trained), device

    def forward(self, *arguments: Any) -> Any:
        *inputs, upstream = arguments
        # On this thread, which is the one that has the judge's core.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            output = self.model(*inputs)
            values = flatten(output, self._device).values
            if len(values) != len(upstream):
                raise Misfit(f"forward returned {len(values)} tensors or numbers; expected {len(upstream)}.")
            wanted = [(value, given) for value, given in zip(values, upstream, strict=True) if given is not None]
            for value, given in wanted:
                if value.shape != given.shape:
                    raise Misfit(f"The output has shape {tuple(value.shape)}; expected {tuple(given.shape)}.")
                if not value.requires_grad:
                    raise Misfit("The output has no backward pass. Call your kernels in a `torch.autograd.Function`.")
            leaves = [*(each for each in tensors_in(inputs) if each.requires_grad), *self._trained]
            outputs, given_gradients = zip(*wanted, strict=True)
            return output, torch.autograd.grad(outputs, leaves, given_gradients, materialize_grads=True)


def require_gradients(inputs: Any) -> None:
    """Of all floating-point inputs, unless the problem has chosen some."""
    if not any(each.requires_grad for each in tensors_in(inputs)):
        for each in tensors_in(inputs):
            each.requires_grad_(each.is_floating_point() and each.itemsize > 1)


def call_with_any_upstream(model: Any, inputs: Sequence[Any], gradients: bool) -> None:
    """Only to have its kernels launched."""
    if gradients:
        require_gradients(inputs)
    with torch.set_grad_enabled(gradients):
        outputs = [each for each in tensors_in(model(*inputs)) if gradients and each.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
