"""Writes a definition and its workloads as KernelBench's Python source.

The reference is the only part that is taken as code. Names become identifiers that nothing else uses, expressions are
rebuilt from their arithmetic alone, and all other text goes into comments or through `repr`.
"""

import ast
import builtins
import graphlib
import keyword
import math
import re
import textwrap
from collections.abc import Iterable, Sequence

from kernelbench_env.problem import STORED_TENSORS
from kernelbench_env.problems.definitions.draws import drawn
from kernelbench_env.problems.definitions.schema import (
    Constant,
    Definition,
    Derived,
    Drawn,
    Scalar,
    Stored,
    Tensor,
    Variable,
    Workload,
)
from kernelbench_env.problems.definitions.stored import READER, Finder, Store
from kernelbench_env.problems.files import NotAProblem, defined_names, parsed
from kernelbench_env.problems.writing import Value, function, indented, workloads_function

_OURS = {"Model", "get_inputs", "get_init_inputs", "get_workloads", "stored_tensor", STORED_TENSORS}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.UAdd, ast.USub)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_LONGEST_EXPRESSION = 200
_RANDOM = Drawn(type="random")  # as is any input that a workload does not name


def source_of(definition: Definition, workloads: Sequence[Workload], find: Finder) -> str:
    return _Writer(definition, workloads, Store(find)).source()


class _Writer:
    def __init__(self, definition: Definition, workloads: Sequence[Workload], store: Store) -> None:
        self._definition, self._workloads, self._store = definition, workloads, store
        self._reference = re.sub(r"\r\n?", "\n", definition.reference.removeprefix("\ufeff")).strip("\n")
        self._defined = _checked_names(self._reference)
        self._taken = self._defined | _OURS | {"torch", "self", *dir(builtins), *keyword.kwlist}
        self._inputs = {name: self._identifier(name) for name in definition.inputs}
        self._axes = {name: self._identifier(name) for name in definition.axes}
        self._custom, self._entry = self._identifier("custom"), self._identifier("custom_inputs")
        self._columns: dict[str, Sequence[Value]] = {}
        """The top-level names, each with its value in every workload."""

    def source(self) -> str:
        definition, arguments = self._definition, ", ".join(self._inputs.values())
        scalars = [name for name in self._inputs if self._kinds(name) == ["scalar"]]
        custom = any("custom" in self._kinds(name) for name in self._inputs)
        drawing = [*self._axis_lines(), *self._input_lines(scalars), *(self._custom_lines(scalars) if custom else ())]
        drawing += self._input_lines(name for name in self._inputs if name not in scalars)
        forward = function(f"forward(self, {arguments})", [f"return run({arguments})"])
        stated = [f"{name} = {_literal(values[0])}" for name, values in self._columns.items()]
        rows = dict.fromkeys(zip(*(map(_literal, values) for values in self._columns.values()), strict=True))
        parts = (
            self._reference,
            "import torch" * ("torch" not in self._defined),
            f"{self._entry} = get_inputs" * (custom and definition.custom_inputs_entrypoint == "get_inputs"),
            "\n".join(["class Model(torch.nn.Module):", *indented([*self._notes(), *forward.split("\n")])]),
            "\n".join(stated),
            function("get_inputs()", [*drawing, f"return [{arguments}]"]),
            function("get_init_inputs()", ["return []"]),
            workloads_function(list(self._columns), list(rows)) if rows else "",
            *((READER, line) if (line := self._store.line()) else ()),
        )
        return "\n\n\n".join(filter(None, parts)) + "\n"

    def _identifier(self, name: str) -> str:
        free = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_0123456789") or "value"
        while free in self._taken:
            free += "_"
        self._taken.add(free)
        return free

    def _column(self, name: str, values: Sequence[Value]) -> str:
        self._columns[name := self._identifier(name)] = values
        return name

    def _notes(self) -> list[str]:
        definition = self._definition
        notes = [definition.description or definition.name]
        inputs = definition.inputs.items()
        notes += [f"{self._inputs[name]}: {tensor.description}" for name, tensor in inputs if tensor.description]
        notes += [f"It holds that {constraint}." for constraint in definition.constraints or ()]
        for name, tensor in definition.outputs.items():
            shape = "" if tensor.shape is None else f" [{', '.join(map(str, tensor.shape))}]"
            notes.append(f"Returns {name}, {tensor.dtype}{shape}. {tensor.description or ''}")
        printable = ("".join(char if char.isprintable() else " " for char in note) for note in notes)
        return [f"# {line}" for note in printable for line in textwrap.wrap(note, 110)]

    def _axis_lines(self) -> list[str]:
        """Constants are local, so that nothing takes them for sizes that may vary."""
        lines, needs = {}, {}
        for name, axis in self._definition.axes.items():
            ours = self._axes[name]
            if isinstance(axis, Variable):
                if any(name not in workload.axes for workload in self._workloads):
                    raise NotAProblem(f"a workload has no value for the axis {name!r}")
                self._columns[ours] = [workload.axes[name] for workload in self._workloads]
                continue
            code = self._expression(axis.expression) if isinstance(axis, Derived) else str(axis.value)
            lines[ours], needs[ours] = f"{ours} = {code}", re.findall(r"\w+", code)
        try:
            return [lines[name] for name in graphlib.TopologicalSorter(needs).static_order() if name in lines]
        except graphlib.CycleError:
            raise NotAProblem("its axes are defined in terms of each other") from None

    def _expression(self, text: str) -> str:
        if text in self._axes:
            return self._axes[text]
        refusal = NotAProblem(f"its size {text[:_LONGEST_EXPRESSION]!r} is not arithmetic on its axes")
        try:
            statements = parsed(text.strip()).body if len(text) <= _LONGEST_EXPRESSION else []
        except NotAProblem:
            raise refusal from None
        if len(statements) != 1 or not isinstance(statement := statements[0], ast.Expr):
            raise refusal
        for node in ast.walk(statement.value):
            if isinstance(node, ast.Name) and node.id in self._axes:
                node.id = self._axes[node.id]
            elif isinstance(node, ast.Name) or not (isinstance(node, _ARITHMETIC + _OPERATORS) or _is_number(node)):
                raise refusal
        code = ast.unparse(statement)
        return f"int({code})" if re.search(r"[.]|(?<!/)/(?!/)", code) else code

    def _sizes(self, tensor: Tensor) -> list[str]:
        codes = [self._expression(str(size)) for size in tensor.shape or ()]
        return [code if re.fullmatch(r"\w+", code) else f"({code})" for code in codes]

    def _given(self, name: str) -> list[Drawn | Scalar | Stored]:
        return [workload.inputs.get(name, _RANDOM) for workload in self._workloads]

    def _kinds(self, name: str) -> list[str]:
        return list(dict.fromkeys(given.type for given in self._given(name)))

    def _input_lines(self, names: Iterable[str]) -> list[str]:
        lines = []
        for name in names:
            *others, last = self._kinds(name)
            code = self._value(name, last)
            chosen = self._column(f"{name}_kind", [given.type for given in self._given(name)]) if others else ""
            for kind in others:
                code = f"{self._value(name, kind)} if {chosen} == {kind!r} else {code}"
            lines.append(f"{self._inputs[name]} = {code}")
        return lines

    def _value(self, name: str, kind: str) -> str:
        tensor, givens = self._definition.inputs[name], self._given(name)
        if kind == "custom":
            return f"{self._custom}[{name!r}]"
        if kind == "random":
            return drawn(name, tensor, self._sizes(tensor), self._reference)
        if kind == "scalar":
            values = [given.value if isinstance(given, Scalar) else None for given in givens]
            return self._column(f"{name}_value", values) if len(set(map(repr, values))) > 1 else _literal(values[0])
        keys = [
            self._store.add(given, tensor.dtype, self._known_shape(tensor, workload))
            if isinstance(given, Stored)
            else None
            for given, workload in zip(givens, self._workloads, strict=True)
        ]
        shape = f"[{', '.join(self._sizes(tensor))}]"
        return f"stored_tensor({self._column(f'{name}_key', keys)}, torch.{tensor.dtype}, {shape})"

    def _known_shape(self, tensor: Tensor, workload: Workload) -> list[int | None]:
        """Expressions are not worked out here, where nothing is confined."""
        constants = {name: axis.value for name, axis in self._definition.axes.items() if isinstance(axis, Constant)}
        return [(workload.axes | constants).get(str(size)) for size in tensor.shape or ()]

    def _custom_lines(self, scalars: list[str]) -> list[str]:
        entry = self._definition.custom_inputs_entrypoint
        if entry not in self._defined:
            raise NotAProblem("it has custom inputs, and its reference lacks a custom_inputs_entrypoint")
        known = self._axes | {name: self._inputs[name] for name in scalars}
        values = ", ".join(f"{name!r}: {ours}" for name, ours in known.items())
        called = self._entry if entry == "get_inputs" else entry
        return [f"{self._custom} = {called}({{{values}}}, torch.empty(0).device)"]


def _checked_names(reference: str) -> set[str]:
    """Those that it defines."""
    try:
        defined = defined_names(module := parsed(reference))
    except NotAProblem as fault:
        raise NotAProblem(str(fault).replace("it is", "its reference is", 1), fault.detail) from None
    if "run" not in defined:
        raise NotAProblem("its reference does not define run")
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    if clashes := sorted(_OURS & defined & used):
        raise NotAProblem(f"its reference uses the name {clashes[0]}, which a problem needs for itself")
    return defined


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _literal(value: Value) -> str:
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
