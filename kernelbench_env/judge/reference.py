"""A problem's own model on the judge's device, and its inputs from several distributions.

Only what `get_inputs` draws from is changed. What it builds from the draws (a symmetric matrix, a softmax, labels, a
mask) is left alone, so every distribution keeps the problem's structure and dtypes.
"""

import contextlib
import random
import secrets
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness import weights
from kernelbench_env.harness.buffers import shares_memory, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.problem import Problem
from kernelbench_env.protocols import NATIVE, SHIFTED, SIGNED

DESCRIPTIONS = {
    NATIVE: "the problem's own inputs",
    SIGNED: "signed inputs",
    SHIFTED: "scaled and shifted inputs",
}
NORMAL_FOR = {torch.rand: torch.randn, torch.randn: torch.randn}
NORMAL_FOR |= {torch.rand_like: torch.randn_like, torch.randn_like: torch.randn_like}  # type: ignore[dict-item]


class _Redrawn(TorchFunctionMode):
    def __init__(self, shifted: bool) -> None:
        super().__init__()
        self._shifted = shifted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawn = NORMAL_FOR.get(func, func)(*args, **kwargs or {})
        if self._shifted and func in NORMAL_FOR and drawn.is_floating_point():
            _scale_and_shift(drawn)
        return drawn


def _scale_and_shift(tensor: torch.Tensor) -> None:
    """Gives every sample, channel and position a scale and a mean of its own.

    With identically distributed elements, half of a large reduction has the mean of the whole, and every image looks
    alike to a network that pools.
    """
    split = min(2, tensor.dim() - 1)
    positions = tensor.shape[split:]
    samples = (*tensor.shape[:split], *(1 for _ in positions))
    scale = 2 ** random.uniform(-1, 2)
    shift = random.choice((-1, 1)) * random.uniform(0.2, 0.8)
    for shape, gain, mean in ((positions, 1.0, shift), (samples, scale, 0.0)):
        factors = tensor.new_empty(shape).uniform_(0.5 * gain, 1.5 * gain)
        offsets = tensor.new_empty(shape).normal_(mean, 0.5 * gain)
        torch.addcmul(offsets, tensor, factors, out=tensor)


BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
State = list[tuple[dict[str, Any], str, Any]]


class BadProblem(Exception):
    """The problem cannot be graded on this device. The message says why."""


@contextlib.contextmanager
def blaming_problem() -> Iterator[None]:
    try:
        yield
    except (BadProblem, torch.OutOfMemoryError, MemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        raise BadProblem(f"Its reference fails: {type(error).__name__}: {str(error)[:500]}") from error


@dataclass
class Case:
    """One draw of inputs, and what the reference made of it."""

    distribution: str
    input_seed: int  # never leaves the judge
    call_seed: int
    state_before: State
    inputs: list[Any]
    expected: list[torch.Tensor]
    ms: float
    changes_inputs: bool


class Reference:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.device = device
        self.seed = secrets.randbits(62)
        module = sys.modules["problem"] = types.ModuleType("problem")
        exec(compile(problem.source, f"problem {problem.id}", "exec"), vars(module))
        self._get_inputs = module.get_inputs
        self.model = device.construct(module.Model, module.get_init_inputs, self.seed)
        self.constants = weights.constants_of(self.model) if device.protocol.varies_weights else ()
        weights.vary(self.model, self.constants, self.seed)
        self._initial_state = self.state()

    def draw(self, distribution: str, seed: int) -> list[Any]:
        device = self.device
        device.seed(seed)
        redrawn = contextlib.nullcontext() if distribution == NATIVE else _Redrawn(distribution == SHIFTED)
        with torch.device(device.kind), redrawn:
            values = self._get_inputs()

        def place(tensor: torch.Tensor) -> torch.Tensor:
            narrowed = device.dtype != torch.float32 and tensor.is_floating_point()
            return tensor.detach().to(device.kind, device.dtype if narrowed else tensor.dtype)

        placed: list[Any] = tree_map_only(torch.Tensor, place, list(values))
        return placed

    def run(self, distribution: str) -> Case:
        """A timed call on new inputs."""
        input_seed, call_seed = secrets.randbits(62), secrets.randbits(62)
        values, state = self.draw(distribution, input_seed), self.state()
        versions = [tensor._version for tensor in tensors_in(values)]
        output, ms = self.device.timed_call(self.model, values, call_seed)
        expected = self._detached(output, values)
        changes_inputs = versions != [tensor._version for tensor in tensors_in(values)]
        if changes_inputs:
            del values
            values = self.draw(distribution, input_seed)
        return Case(distribution, input_seed, call_seed, state, values, expected, ms, changes_inputs)

    @contextlib.contextmanager
    def rewound(self, case: Case) -> Iterator[list[Any]]:
        """The inputs, model state and random state of `case`, for running it again in some other way."""
        values = self.draw(case.distribution, case.input_seed) if case.changes_inputs else case.inputs
        now = self.state()
        self._restore(case.state_before)
        self.device.seed(case.call_seed)
        try:
            yield values
        finally:
            self._restore(now)
            self.device.reset_flags()

    def time_again(self, model: Callable[..., Any], case: Case) -> float:
        with self.rewound(case) as values:
            return self.device.timed_call(model, values, case.call_seed)[1]

    def forget(self, case: Case) -> None:
        """Undoes a call that the submission will not be given."""
        self._restore(case.state_before)

    def reset(self) -> None:
        """Back to the state of a new model, which is where each submission starts."""
        self._restore(self._initial_state)

    def state(self) -> State:
        """What a call may change that bears on later outputs."""
        return [
            (members, name, value.clone() if isinstance(value, torch.Tensor) else value)
            for module in self.model.modules()
            for members in (module._buffers, vars(module))
            for name, value in members.items()
            if isinstance(value, torch.Tensor) or (_is_users(module) and isinstance(value, int | float | None))
            if not (module.training and name in BATCH_STATISTICS)
        ]

    def _restore(self, state: State) -> None:
        for members, name, value in state:
            members[name] = value.clone() if isinstance(value, torch.Tensor) else value

    def _detached(self, output: Any, values: list[Any]) -> list[torch.Tensor]:
        """The output's tensors, sharing no memory with the inputs."""
        outputs = [t.clone() if shares_memory(t, values) else t for t in tensors_in(output)]
        if not outputs:
            raise BadProblem("Its model returns no tensor.")
        return outputs


def _is_users(module: torch.nn.Module) -> bool:
    return type(module).__module__ == "problem"
