"""Example calls as a problem's `get_inputs` and `get_workloads`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from kernelbench_env.harness.workloads import MOST_WORKLOADS
from kernelbench_env.problems.modules import tensors
from kernelbench_env.problems.modules.code import Code, Unwritable

Example = dict[str, Any]
"""The positional arguments of one call, by their names."""

_STRIDED = '''
def strided(values, strides):
    """The values, laid out in memory with these strides."""
    once = tuple(slice(None if stride else 1) for stride in strides)
    tensor = values.new_empty_strided(values.shape, strides)
    tensor[once] = values[once]
    return tensor
'''


def as_examples(module: torch.nn.Module, inputs: Sequence[Any]) -> list[Example]:
    if not 0 < len(inputs) <= MOST_WORKLOADS:
        raise Unwritable(f"expected 1 to {MOST_WORKLOADS:,} examples of its inputs, and not {len(inputs):,}")
    signature = inspect.signature(module.forward)
    required = [each for each in signature.parameters.values() if each.default is each.empty and _is_named(each)]
    if len(required) > 1 and not all(isinstance(each, tuple | list | dict) for each in inputs):
        inputs = [tuple(inputs)]  # these can only be the arguments of one call
    return [_example(signature, given, number) for number, given in enumerate(inputs, start=1)]


def _example(signature: inspect.Signature, given: Any, number: int) -> Example:
    """A problem's arguments are positional, so defaults fill any gaps."""
    try:
        bound = signature.bind(**given) if isinstance(given, dict) else signature.bind(*_as_tuple(given))
    except TypeError as error:
        raise Unwritable(f"example {number} does not fit its forward ({error}). Give each call as a tuple") from None
    example: Example = {}
    for parameter in signature.parameters.values():
        if not bound.arguments:
            break
        value = bound.arguments.pop(parameter.name, parameter.default)
        if parameter.kind is parameter.VAR_POSITIONAL and value is not parameter.empty:
            example |= {f"{parameter.name}_{n}": each for n, each in enumerate(value)}
        elif _is_named(parameter):
            example[parameter.name] = value
        else:
            names = ", ".join(name for name in given if name not in example)
            raise Unwritable(f"its forward takes {names} only by keyword, and a problem's arguments are positional")
    return example


def _as_tuple(given: Any) -> Sequence[Any]:
    return given if isinstance(given, tuple | list) else (given,)


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)


def input_functions(examples: list[Example], code: Code) -> str:
    """Shapes, and whatever else differs between the examples, become the top-level names that workloads set."""
    sizes: dict[str, list[Any]] = {}

    def field(name: str, values: list[Any]) -> str:
        if not name.endswith("_shape") and all(value == values[0] for value in values):
            return code.value(values[0], name)
        sizes[name := code.name(name)] = values
        return name

    def expression(name: str, values: list[Any]) -> str:
        first = values[0]
        if len({_kind(value) for value in values}) > 1:
            raise Unwritable(f"the examples differ in the type, dtype or length of {name}. Make a problem of each kind")
        if isinstance(first, torch.Tensor):
            if any(each.layout != torch.strided or each.is_meta or each.is_nested for each in values):
                raise Unwritable(f"{name} is not an ordinary dense tensor")
            text = tensors.like(values, lambda part, each: field(f"{name}_{part}", each))
            if all(each.is_contiguous() for each in values):
                return text
            return f"{code.helper(_STRIDED)}({text}, {field(f'{name}_strides', [[*v.stride()] for v in values])})"
        if isinstance(first, tuple | list):
            items = [expression(f"{name}_{n}", [value[n] for value in values]) for n in range(len(first))]
            return f"[{', '.join(items)}]" if isinstance(first, list) else f"({''.join(f'{i}, ' for i in items)})"
        if isinstance(first, dict):
            pairs = (f"{key!r}: {expression(f'{name}_{key}', [value[key] for value in values])}" for key in first)
            return "{" + ", ".join(pairs) + "}"
        if not isinstance(first, bool | int | float | str | None):
            raise Unwritable(f"{name} is a {type(first).__name__}. Inputs are tensors, numbers, and containers of them")
        return field(name, values)

    if len({tuple(example) for example in examples}) > 1:
        raise Unwritable("the examples differ in which arguments they give. Make a problem of each kind")
    arguments = [f"        {expression(name, [each[name] for each in examples])},  # {name}\n" for name in examples[0]]
    workloads = dict.fromkeys(code.value({name: sizes[name][n] for name in sizes}, "") for n in range(len(examples)))
    parts = [
        "\n".join(f"{name} = {code.value(values[0], name)}" for name, values in sizes.items()),
        f"def get_inputs():\n    return [\n{''.join(arguments)}    ]",
        "def get_init_inputs():\n    return []",
    ]
    if len(workloads) > 1:
        listed = "".join(f"        {workload},\n" for workload in workloads)
        parts.append(f"def get_workloads():\n    return [\n{listed}    ]")
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _kind(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype
    return type(value), tuple(value) if isinstance(value, dict) else isinstance(value, tuple | list) and len(value)
