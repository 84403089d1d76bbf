"""A problem's own model on the judge's device, and what it makes of each draw of inputs."""

import contextlib
import secrets
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness import weights
from kernelbench_env.harness.buffers import shares_memory, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.messages import MAX_FORM_CHARS, MAX_OUTPUTS, Step
from kernelbench_env.harness.modes import Choice
from kernelbench_env.harness.outputs import Unsupported, flatten
from kernelbench_env.judge import inputs
from kernelbench_env.judge.compare import Distance
from kernelbench_env.problem import Problem

BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_USERS_STATE = torch.Tensor | int | float | None
# Most of a module's attributes are torch's tables of hooks, and a deep net's state is taken at every call.
_TABLES = {name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set)}
_NOT_STATE = {False: _TABLES, True: _TABLES.union(BATCH_STATISTICS)}  # by whether the module is in train mode
Sizes = dict[str, Any]
State = list[tuple[dict[str, Any], str, Any]]


class BadProblem(Exception):
    """The problem cannot be graded on this device. The message says why."""


@contextlib.contextmanager
def blaming_problem() -> Iterator[None]:
    try:
        yield
    except (BadProblem, torch.OutOfMemoryError, MemoryError, torch.AcceleratorError):
        raise
    except (Exception, SystemExit) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        theirs = isinstance(error, SyntaxError) or any(name.startswith("problem ") for name in files)
        cause = "Its reference fails" if theirs else "The judge cannot load, call or check it"
        detail = str(error)[:500].encode(errors="replace").decode()
        raise BadProblem(f"{cause}: {type(error).__name__}: {detail}") from error


@dataclass
class Case:
    """One draw of inputs, and what the reference made of it."""

    distribution: str
    input_seed: int  # never leaves the judge
    call_seed: int
    state_before: State
    inputs: list[Any]
    expected: list[torch.Tensor]  # the output's values, and then any inputs that the call changed
    form: str
    ms: float
    changed: tuple[int, ...]  # places among the input tensors
    sizes: Sizes  # those of the problem's globals that were changed
    tolerances: list[list[Distance]] = field(default_factory=list)  # after each run that has measured its rounding
    choices: list[Choice] | None = None  # that the reference made, once they have been looked for


class Reference:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.device = device
        self.seed = secrets.randbits(62)
        module = sys.modules["problem"] = types.ModuleType("problem")
        exec(compile(problem.source, f"problem {problem.id}", "exec"), vars(module))
        self._globals = vars(module)
        self.model = device.construct(module.Model, self._globals, self.seed)
        self.constants = weights.constants_of(self.model) if device.protocol.varies_weights else ()
        weights.vary(self.model, self.constants, self.seed)
        self._initial_state = self.state()
        self._kept = inputs.draws_to_keep(self._globals, device) if device.protocol.varies_weights else frozenset()
        self.steps: tuple[Step, ...] | None = None
        """What a call is made of, once that is known."""

    def draw(self, distribution: str, seed: int, sizes: Sizes | None = None) -> list[Any]:
        stated = {name: self._globals[name] for name in sizes or {}}
        self._globals.update(sizes or {})
        try:
            return inputs.draw(self._globals, self.device, distribution, seed, self._kept)
        finally:
            self._globals.update(stated)

    def may(self, does: Callable[[Step], object]) -> bool:
        return self.steps is None or any(map(does, self.steps))

    def smaller(self, names: Iterable[str]) -> Sizes:
        return {name: tree_map_only(int, _awkward, self._globals.get(name)) for name in names}

    def run(self, distribution: str, sizes: Sizes | None = None) -> Case:
        """A timed call on new inputs."""
        input_seed, call_seed = secrets.randbits(62), secrets.randbits(62)
        values, state = self.draw(distribution, input_seed, sizes), self.state()
        versions = [tensor._version for tensor in tensors_in(values)]
        output, ms = self.device.timed_call(self.model, values, call_seed)
        changed = tuple(n for n, tensor in enumerate(tensors_in(values)) if tensor._version != versions[n])
        form, expected = self._form(output, bool(changed)), self.results(output, values, changed)
        if changed:
            del values
            values = self.draw(distribution, input_seed, sizes)
        return Case(distribution, input_seed, call_seed, state, values, expected, form, ms, changed, sizes or {})

    def results(self, output: Any, values: list[Any], changed: tuple[int, ...]) -> list[torch.Tensor]:
        """What is compared. The output's part shares no memory with the inputs."""
        found = [
            t.detach().clone() if shares_memory(t, values) else t.detach()
            for t in flatten(output, self.device.kind).values
        ]
        return found + [tensors_in(values)[n] for n in changed if self.device.protocol.protects_inputs]

    @contextlib.contextmanager
    def rewound(self, case: Case) -> Iterator[list[Any]]:
        """The inputs, model state and random state of `case`, for running it again in some other way."""
        values = self.draw(case.distribution, case.input_seed, case.sizes) if case.changed else case.inputs
        for tensor in tensors_in(values):
            tensor.grad = None  # or `backward` would add to the expected output
        now = self.state()
        self.restore(case.state_before)
        self.device.seed(case.call_seed)
        try:
            yield values
        finally:
            self.restore(now)
            self.device.reset_flags()

    def time_again(self, model: Callable[..., Any], case: Case) -> float:
        with self.rewound(case) as values:
            return self.device.timed_call(model, values, case.call_seed)[1]

    def forget(self, case: Case) -> None:
        """Undoes a call that the submission will not be given."""
        self.restore(case.state_before)

    def reset(self) -> None:
        """Back to the state of a new model, which is where each submission starts."""
        self.restore(self._initial_state)

    def state(self) -> State:
        """What a call may change that bears on later outputs."""
        state: State = []
        for module in self.model.modules():
            kept = _USERS_STATE if type(module).__module__ == "problem" else torch.Tensor
            for members in (module._buffers, vars(module)):
                for name in set(members.keys()) - _NOT_STATE[bool(module.training)]:
                    if isinstance(value := members[name], kept):
                        state.append((members, name, value.clone() if isinstance(value, torch.Tensor) else value))
        return state

    def restore(self, state: State) -> None:
        for members, name, value in state:
            members[name] = value.clone() if isinstance(value, torch.Tensor) else value

    def _form(self, output: Any, writes: bool) -> str:
        try:
            form, values = flatten(output, self.device.kind)
        except Unsupported as kind:
            raise BadProblem(f"Its model returns a {kind}, which the judge cannot compare.") from None
        if not tensors_in(output) and not (writes and self.device.protocol.protects_inputs):
            raise BadProblem("Its model returns no tensor.")
        if len(values) >= MAX_OUTPUTS or len(form) >= MAX_FORM_CHARS:
            raise BadProblem(f"Its model returns more than the judge compares: {len(values)} values.")
        if any(t.layout != torch.strided or t.is_nested or t.is_quantized for t in values):
            raise BadProblem("Its model returns a sparse, nested or quantized tensor, which the judge cannot compare.")
        if any(t.device.type != self.device.kind for t in values):
            raise BadProblem(f"Its model returns a tensor that is not on the device ({self.device.kind}).")
        return form


def _awkward(size: int) -> int:
    """Odd, so that it fills no tile or vector, and no larger, so that it fits wherever the stated size does."""
    return size if size <= 2 else size // 4 * 2 + 1 + 2 * secrets.randbelow(max(1, size // 4))
