"""A user's own module as a problem.

The module is a live object of the caller's, so unlike a problem file it is run here. `code` writes out the methods that
its `forward` needs, `state` a constructor that gives it its present attributes, and `inputs` the examples.
"""

import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelbench_env.errors import InputError
from kernelbench_env.harness.outputs import Unsupported, flatten
from kernelbench_env.harness.workloads import sized, workloads_of
from kernelbench_env.problem import Problem
from kernelbench_env.problems.files import check_source
from kernelbench_env.problems.modules.code import Code, Unwritable
from kernelbench_env.problems.modules.inputs import Example, as_examples, input_functions
from kernelbench_env.problems.modules.state import model_class


def problem_from_module(module: torch.nn.Module, *inputs: Any) -> Problem:
    """A problem whose `Model` does what `module` does, and has the same `state_dict` keys.

    Each of `inputs` is an example call, and so a workload: a tensor, a tuple of arguments, or a dict of them by name.
    The problem keeps their shapes, strides, dtypes and rough range. It holds neither their values nor the parameters'.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected an instance of torch.nn.Module, and not {module!r:.80}.")
    name = type(module).__name__
    try:
        examples = as_examples(module, inputs)
        with _failing("it cannot be written as source"):
            source = _source(module, examples)
        check_source(source, name)
        _verify(source, module, examples)
    except Unwritable as reason:
        raise InputError(f"{name} cannot be turned into a problem: {reason}.") from reason.__cause__
    return Problem(id=name, name=name, source=source)


def _source(module: torch.nn.Module, examples: list[Example]) -> str:
    """Only members that the code mentions are written, and each may mention more."""
    mentioned = {"forward"}
    while True:
        code = Code(module, mentioned)
        rest = f"{model_class(module, code)}\n\n\n{input_functions(examples, code)}"
        if code.mentions <= mentioned:
            return f"{code.source()}\n\n{rest}"
        mentioned = mentioned | code.mentions


def _verify(source: str, module: torch.nn.Module, examples: list[Example]) -> None:
    """The problem must give what the module gives, on the same weights."""
    tensors = [leaf for leaf in tree_leaves([[*module.parameters()], examples]) if isinstance(leaf, torch.Tensor)]
    device = tensors[0].device if tensors else torch.device("cpu")
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.no_grad(),
        _imported(source) as problem,
    ):
        with _failing("its copy cannot be built"):
            model = problem.Model().to(device)
            model.load_state_dict(module.state_dict())
        for number, example in enumerate(examples, start=1):
            with _failing(f"it fails on example {number}, given by position"):
                expected = _output(module, example, device)
            with _failing(f"its copy fails on example {number}"):
                actual = _output(model, example, device)
            with _failing(f"its copy gives another output on example {number}"):
                torch.testing.assert_close(actual, expected, equal_nan=True)
        for sizes in workloads_of(vars(problem)):
            with sized(vars(problem), sizes), _failing("it fails on random inputs like the examples"):
                _output(model, dict(enumerate(problem.get_inputs())), device)


def _output(module: torch.nn.Module, example: dict[Any, Any], device: torch.device) -> list[torch.Tensor]:
    """Changes neither the example nor the module's buffers."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tuple(example.values()))
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(0)
    try:
        return flatten(torch.func.functional_call(module, buffers, arguments), device.type).values
    except Unsupported as kind:
        raise Unwritable(f"it returns a {kind}, which cannot be compared") from None


@contextmanager
def _imported(source: str) -> Iterator[Any]:
    problem = types.ModuleType(f"problem_{id(source)}")
    sys.modules[problem.__name__] = problem  # where a dataclass looks for its globals
    try:
        with _failing("its copy cannot be imported"):
            exec(compile(source, "problem", "exec"), vars(problem))
        yield problem
    finally:
        del sys.modules[problem.__name__]


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except Unwritable:
        raise
    except Exception as error:
        raise Unwritable(f"{what} ({type(error).__name__}: {' '.join(str(error).split())[:300]})") from error
