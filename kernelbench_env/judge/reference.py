"""A problem's own model on the judge's device, and what it makes of each draw of one workload's inputs."""

import contextlib
import copy
import pickle
import secrets
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness import models, weights
from kernelbench_env.harness.buffers import shares_memory, tensors_in
from kernelbench_env.harness.device import Device, init_arguments
from kernelbench_env.harness.gradients import Backward, require_gradients
from kernelbench_env.harness.messages import MAX_FORM_CHARS, MAX_OUTPUTS, Blueprint, Step, Weight
from kernelbench_env.harness.modes import Choice
from kernelbench_env.harness.outputs import Unsupported, flatten
from kernelbench_env.harness.workloads import BadWorkloads, sized, workloads_of
from kernelbench_env.judge import inputs
from kernelbench_env.judge.compare import Distance
from kernelbench_env.problem import Problem
from kernelbench_env.protocols import NATIVE
from kernelbench_env.sizes import names_for_inputs
from kernelbench_env.verdict import Sizes, shown

BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Most of a module's attributes are torch's tables of hooks, and a deep net's state is taken at every call.
_TABLES = {name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set)}
_NOT_STATE = {False: _TABLES, True: _TABLES.union(BATCH_STATISTICS)}  # by whether the module is in train mode


class Saved(NamedTuple):
    """Of one table of a module's members."""

    members: dict[str, Any]
    values: dict[str, Any]
    names: set[str] | None  # all that it had, if a call may add to them


State = list[Saved]


class BadProblem(Exception):
    """The problem cannot be graded on this device. The message says why."""

    def __init__(self, reason: str, sizes: Sizes | None = None) -> None:
        super().__init__(f"{reason} (With {shown(sizes)}.)" if sizes else reason)


@contextlib.contextmanager
def blaming_problem(sizes: Sizes | None = None) -> Iterator[None]:
    try:
        yield
    except (BadProblem, torch.OutOfMemoryError, MemoryError, torch.AcceleratorError):
        raise
    except BadWorkloads as error:
        raise BadProblem(str(error)) from None
    except (Exception, SystemExit) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        theirs = isinstance(error, SyntaxError) or any(name.startswith("problem ") for name in files)
        cause = "Its reference fails" if theirs else "The judge cannot load, call or check it"
        detail = str(error)[:500].encode(errors="replace").decode()
        raise BadProblem(f"{cause}: {type(error).__name__}: {detail}", sizes) from error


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
    tolerances: list[list[Distance]] = field(default_factory=list)  # after each run that has measured its rounding
    choices: list[Choice] | None = None  # that the reference made, once they have been looked for


class Build:
    """The problem's model, for those workloads that give its constructor the same arguments."""

    def __init__(self, problem: dict[str, Any], device: Device, blueprint: Blueprint, gradients: bool) -> None:
        self.module: torch.nn.Module = device.construct(problem["Model"], problem, blueprint.seed, blueprint.sizes)
        self.is_random = device.has_drawn(blueprint.seed) or _has_random_arguments(problem, device, blueprint)
        if device.protocol.varies_weights:
            blueprint = replace(blueprint, constants=weights.constants_of(self.module))
        models.give_weights(self.module, device, problem, blueprint)
        if gradients:
            trained = {name: each for name, each in self.module.named_parameters() if each.requires_grad}
            blueprint = replace(blueprint, trained=weights.described(trained))
        self.blueprint, self.model = blueprint, models.as_called(self.module, device, blueprint)
        self.weight_bytes = sum(weight.nbytes for weight in weights.tensors_of(self.module).values())
        self._initial_state = self.state()

    def weights(self) -> tuple[Weight, ...]:
        """Without the batch statistics of layers in train mode, which a submission need not keep."""
        training = [f"{name}.".lstrip(".") for name, layer in self.module.named_modules() if layer.training]
        unused = {prefix + statistic for prefix in training for statistic in BATCH_STATISTICS}
        return weights.described({k: v for k, v in weights.tensors_of(self.module).items() if k not in unused})

    def reset(self) -> None:
        """Back to the state of a new model, which is where each submission starts."""
        _restore(self._initial_state)

    def state(self) -> State:
        """What a call may change that bears on later outputs: torch's modules' tensors, and anything in the others."""
        state: State = []
        for module in self.module.modules():
            is_users = type(module).__module__ == "problem"
            for members in (module._buffers, vars(module)):
                names = set(members.keys()) - _NOT_STATE[bool(module.training)]
                values = {n: _copied(members[n]) for n in names if is_users or isinstance(members[n], torch.Tensor)}
                if is_users or values:
                    state.append(Saved(members, values, set(members) if is_users else None))
        return state


def _has_random_arguments(problem: dict[str, Any], device: Device, blueprint: Blueprint) -> bool:
    device.seed(blueprint.seed)
    init_arguments(problem, blueprint.sizes)
    return device.has_drawn(blueprint.seed)


def _restore(state: State) -> None:
    for members, values, names in state:
        for added in () if names is None else members.keys() - names:
            del members[added]
        for name, value in values.items():
            members[name] = _copied(value)


def _copied(value: Any) -> Any:
    """A parameter in a list stays the one that is trained."""
    if isinstance(value, list | tuple | dict):
        return tree_map_only(lambda leaf: type(leaf) is torch.Tensor, torch.Tensor.clone, value)
    return value.clone() if isinstance(value, torch.Tensor) else value


class Reference:
    """At the problem's first workload. `at` gives it at another."""

    def __init__(self, problem: Problem, device: Device, gradients: bool = False, loads_weights: bool = False) -> None:
        self.device, self.has_gradients = device, gradients
        self._seed = secrets.randbits(62)
        self._checkpoint_seed = secrets.randbits(62) if loads_weights else None
        module = sys.modules["problem"] = types.ModuleType("problem")
        exec(compile(problem.source, f"problem {problem.id}", "exec"), vars(module))
        self._globals = vars(module)
        self._builds: dict[object, Build] = {}
        self.workloads = workloads_of(self._globals)
        if unread := sorted({name for sizes in self.workloads for name in sizes} - names_for_inputs(problem.source)):
            raise BadWorkloads(
                f"A workload sets `{unread[0]}`. Only `get_inputs` and `get_init_inputs` see such a value, "
                "so one of them must read it, and `Model` must not."
            )
        self._settle(self.workloads[0])

    def at(self, sizes: Sizes, build: Build | None = None) -> "Reference":
        other = copy.copy(self)
        other._settle(sizes, build)
        return other

    def smaller(self, names: Iterable[str]) -> "Reference":
        """With other values of these sizes, on which its constructor does not depend."""
        stated = self._globals | self.sizes
        changes = {name: tree_map_only(int, _awkward, stated.get(name)) for name in names}
        return self.at(self.sizes | changes, self.build)

    def compiled(self) -> Callable[..., Any]:
        """For this workload's sizes alone, as a kernel may be."""
        model = torch.compile(self.build.module, dynamic=False)
        if self.build.blueprint.trained is None:
            return model
        trained = [self.build.module.get_parameter(weight.name) for weight in self.build.blueprint.trained]
        return Backward(model, trained, self.device.kind)

    def draw(self, distribution: str, seed: int) -> list[Any]:
        with sized(self._globals, self.sizes):
            values = inputs.draw(self._globals, self.device, distribution, seed, self._kept, self.gain)
        if self.has_gradients:
            require_gradients(values)
            values.append(
                [like if like is None else torch.randn_like(like, device=self.device.kind) for like in self._upstream]
            )
        return values

    def may(self, does: Callable[[Step], object]) -> bool:
        return self.steps is None or any(map(does, self.steps))

    def run(self, distribution: str) -> Case:
        """A timed call on new inputs."""
        input_seed, call_seed = secrets.randbits(62), secrets.randbits(62)
        values, state = self.draw(distribution, input_seed), self.build.state()
        versions = [tensor._version for tensor in tensors_in(values)]
        output, ms = self.device.timed_call(self.model, values, call_seed)
        changed = tuple(n for n, tensor in enumerate(tensors_in(values)) if tensor._version != versions[n])
        form, expected = self._form(output, bool(changed)), self.results(output, values, changed)
        if changed:
            del values
            values = self.draw(distribution, input_seed)
        return Case(distribution, input_seed, call_seed, state, values, expected, form, ms, changed)

    def name_of(self, n: int, case: Case) -> str:
        """Of one of the case's expected values, as the subject of a sentence."""
        leaves = [f"input {place}" for place, each in enumerate(tensors_in(case.inputs)) if each.requires_grad]
        leaves += [f"`{weight.name}`" for weight in self.build.blueprint.trained or ()]
        names = [f"The gradient of {leaf}" for leaf in leaves if self.has_gradients]
        if self.device.protocol.protects_inputs:
            names += [f"Input {place}, which the reference updates in place," for place in case.changed]
        outputs = len(case.expected) - len(names)
        return names[n - outputs] if n >= outputs else "The output" if outputs == 1 else f"Output {n}"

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
        values = self.draw(case.distribution, case.input_seed) if case.changed else case.inputs
        for tensor in tensors_in(values):
            tensor.grad = None  # or `backward` would add to the expected output
        now = self.build.state()
        _restore(case.state_before)
        self.device.seed(case.call_seed)
        try:
            yield values
        finally:
            _restore(now)
            self.device.reset_flags()

    def time_again(self, model: Callable[..., Any], case: Case) -> float:
        with self.rewound(case) as values:
            return self.device.timed_call(model, values, case.call_seed)[1]

    def forget(self, case: Case) -> None:
        """Undoes a call that the submission will not be given."""
        _restore(case.state_before)

    def _settle(self, sizes: Sizes, build: Build | None = None) -> None:
        self.sizes = sizes
        self.steps: tuple[Step, ...] | None = None
        """What a call is made of, once that is known."""
        self.gain = 1.0
        """Of the draws in `LOUD` inputs."""
        self._upstream: list[torch.Tensor | None] = []
        with blaming_problem(sizes):
            self.build = build or self._build()
            self.model = self.build.model
            varies = self.device.protocol.varies_weights
            with sized(self._globals, sizes):
                self._kept = inputs.draws_to_keep(self._globals, self.device) if varies else frozenset()
            if self.has_gradients:
                self._upstream = self._differentiable_outputs()

    def _build(self) -> Build:
        key = object()
        if len(self.workloads) > 1:
            self.device.seed(self._seed)
            arguments = init_arguments(self._globals, self.sizes)
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # then it gets its own
                key = pickle.dumps(arguments)
        if key not in self._builds:
            blueprint = Blueprint(self.sizes, self._seed, checkpoint_seed=self._checkpoint_seed)
            self._builds[key] = Build(self._globals, self.device, blueprint, self.has_gradients)
        return self._builds[key]

    def _differentiable_outputs(self) -> list[torch.Tensor | None]:
        """Each without its data, and None for the others."""
        with torch.enable_grad():
            values = flatten(self.build.module(*self.draw(NATIVE, 0)[:-1]), self.device.kind).values
        if not any(each.requires_grad for each in values):
            raise BadProblem("None of its outputs has a gradient.")
        return [torch.empty(t.shape, dtype=t.dtype, device="meta") if t.requires_grad else None for t in values]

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
