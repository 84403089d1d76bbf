"""Live classes, functions and values as source that needs none of the user's files.

Layers are copied even from installed packages, without their constructors. So the model reads what it must replace, and
a runner is usually spared the import of the package, which can take longer than grading does.
"""

import ast
import copy
import enum
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kernelbench_env.confinement.host_paths import package_folders
from kernelbench_env.problems import imports
from kernelbench_env.problems.modules.tensors import exactly
from kernelbench_env.problems.names import IMPORTS, PROBLEM_NAMES, as_source, free_name, with_globals

ANYTHING = "*"
"""Among the mentions once a package's code is called, which may read any attribute."""

_NAMESPACES = (torch, nn, nn.functional, math, operator)
_CONTAINER_METHODS = {"__getitem__", "__iter__", "__len__"}
_FROM_TORCH = set(dir(nn.Module)) - {"forward"}
_RESTORED = '''
def restored(kind, attributes):
    """An instance with these attributes."""
    instance = kind.__new__(kind)
    vars(instance).update(attributes)
    return instance
'''


class Unwritable(Exception):
    """The message says why."""


def is_torchs(kind: Any) -> bool:
    return (kind.__module__ or "").partition(".")[0] == "torch"


class Code:
    def __init__(self, root: nn.Module, mentioned: set[str]) -> None:
        """Of a layer's class, the members in `mentioned` are written."""
        self.mentioned = mentioned
        self.mentions: set[str] = set()
        """The attributes that the code written so far may read."""
        self._layers = {kind for each in root.modules() for kind in type(each).__mro__[:-1] if not is_torchs(kind)}
        self._names: dict[object, str] = {id(torch): "torch", id(nn): "nn"}
        self._taken = {"torch", "nn", "self", *PROBLEM_NAMES}
        self._imports, self._definitions = ["import torch", "from torch import nn"], list[ast.stmt]()
        self._within: list[int] = []
        self._installed = package_folders()

    def source(self) -> str:
        return as_source([*ast.parse("\n".join(self._imports)).body, *self._definitions])

    def name(self, wish: str, key: object = None) -> str:
        """A top-level name that nothing else has."""
        self._taken.add(name := free_name(wish, self._taken))
        self._names[key] = name
        return name

    def helper(self, source: str) -> str:
        """Adds a function of ours, once, and gives its name."""
        if source not in self._names:
            [function] = ast.parse(source).body
            assert isinstance(function, ast.FunctionDef)
            function.name = self.name(function.name, source)
            self._definitions.append(function)
        return self._names[source]

    def value(self, value: Any, place: str) -> str:
        """An expression for it. `place` says where it was found."""
        if id(value) in self._within:
            raise Unwritable(f"{place} contains itself")
        if id(value) in self._names:
            return self._names[id(value)]
        self._within.append(id(value))
        try:
            return self._expression(value, place)
        finally:
            self._within.pop()

    def _expression(self, value: Any, place: str) -> str:
        inner, kind = functools.partial(self.value, place=place), type(value)
        if isinstance(value, enum.Enum):
            return f"{inner(kind)}.{value.name}"
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if value is None or kind in (bool, int, complex, str, bytes, range, slice, torch.dtype, torch.Size):
            return repr(value)
        if kind is torch.device:
            return f"torch.{value!r}"
        if kind in (tuple, list, set):
            items = sorted(map(inner, value)) if kind is set else list(map(inner, value))
            if kind is tuple:
                return f"({', '.join(items)}{',' * (len(items) == 1)})"
            return f"[{', '.join(items)}]" if kind is list else f"set([{', '.join(items)}])"
        if kind is dict:
            return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{inner(kind)}({', '.join(map(inner, value))})"
        if kind is torch.Tensor and (text := exactly(value)):
            return text
        if isinstance(value, torch.Tensor):
            raise Unwritable(
                f"{place} is a tensor outside the state_dict, and too large to write out. Make it a persistent buffer, "
                "or an argument of forward"
            )
        if kind is functools.partial:
            return f"{inner(kind)}({inner(value.func)}, *{inner(value.args)}, **{inner(value.keywords)})"
        if isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
            return self._named(value, place)
        is_its_vars = hasattr(value, "__dict__") and kind.__new__ in (
            object.__new__,
            types.SimpleNamespace.__new__,
        )
        if is_its_vars and not isinstance(value, nn.Module):
            return f"{self.helper(_RESTORED)}({inner(kind)}, {inner(vars(value))})"
        raise Unwritable(f"{place} holds a {kind.__name__}, which cannot be written as source")

    def _named(self, value: Any, place: str) -> str:
        name = getattr(value, "__name__", "")
        if isinstance(value, types.ModuleType):
            if not self._is_installed(name):
                raise Unwritable(f"{place} uses the module {name} itself, and not only names in it")
            return self._import(value, name, "", name.rpartition(".")[2])
        if isinstance(value, type) and value in self._layers:
            return self._layer(value)
        for space in _NAMESPACES:
            if getattr(space, name, None) is value:
                return f"nn.functional.{name}" if space is nn.functional else f"{self.value(space, place)}.{name}"
        origin = getattr(value, "__module__", None) or ""
        if self._is_installed(origin) and getattr(sys.modules.get(origin), name, None) is value:
            return name if origin == "builtins" else self._import(value, origin, name, name)
        if isinstance(getattr(value, "__self__", None), type):  # as in `Function.apply`
            return f"{self.value(value.__self__, place)}.{name}"
        if isinstance(value, types.MethodType) or not (
            isinstance(value, type) or inspect.isfunction(inspect.unwrap(value))
        ):
            raise Unwritable(f"{place} holds {value!r:.80}, which cannot be written as source")
        return self._define(value, name)

    def _import(self, value: Any, origin: str, member: str, wish: str) -> str:
        if origin.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            self.mentions.add(ANYTHING)
        name = self.name(wish, id(value))
        statement = f"from {origin} import {member}" if member else f"import {origin}"
        self._imports.append(statement + f" as {name}" * (name != (member or origin)))
        return name

    def _define(self, value: Any, wish: str) -> str:
        """A function, or a whole class that is not a layer."""
        name = self.name(wish.strip("<>"), id(value))
        if isinstance(value, type):
            node = _class_node(value)
            module = vars(sys.modules[value.__module__])
            self._definitions.append(self._linked(node, name, module, module, value.__name__))
        else:
            self._definitions.append(self._function(value, name))
        return name

    def _layer(self, kind: type) -> str:
        ancestors = [each for each in kind.__mro__[1:-1] if is_torchs(each) or self._members(each)]
        bases = [each for each in ancestors if not any(each in other.__mro__[1:] for other in ancestors)]
        inherited = ", ".join(self.value(base, kind.__name__) for base in bases)
        [node] = ast.parse(f"class {self.name(kind.__name__, id(kind))}({inherited}): pass").body
        assert isinstance(node, ast.ClassDef)
        node.body = [self._member(name, member, kind) for name, member in self._members(kind).items()] or node.body
        self._definitions.append(node)
        return node.name

    def _members(self, kind: type) -> dict[str, Any]:
        wanted = (self.mentioned - _FROM_TORCH) | _CONTAINER_METHODS
        return {name: member for name, member in vars(kind).items() if name in wanted}

    def _member(self, name: str, member: Any, kind: type) -> ast.stmt:
        for wrapper, holds in ((staticmethod, "__func__"), (classmethod, "__func__"), (property, "fget")):
            if isinstance(member, wrapper):
                node = self._function(getattr(member, holds), name)
                node.decorator_list.insert(0, ast.Name(wrapper.__name__, ast.Load()))
                return node
        if inspect.isfunction(member):
            return self._function(member, name)
        return ast.parse(f"{name} = {self.value(member, f'{kind.__name__}.{name}')}").body[0]

    def _function(self, wrapped: Any, name: str) -> ast.FunctionDef:
        function = inspect.unwrap(wrapped)
        node = _function_node(function)
        # A decorator that gave the function back as it was has no part in calling it.
        own = ("staticmethod", "classmethod", "property")
        node.decorator_list = [
            each for each in node.decorator_list if function is not wrapped and ast.unparse(each) not in own
        ]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {variable: cell.cell_contents for variable, cell in cells}
        node = _WithoutAnnotations().visit(node)
        if ast.get_docstring(node) and self._is_installed(function.__module__):
            node.body = node.body[1:] or [ast.Pass()]
        linked: ast.FunctionDef = self._linked(node, name, scope, function.__globals__, function.__qualname__)
        return linked

    def _linked(self, node: Any, name: str, scope: Mapping[str, Any], module: dict[str, Any], place: str) -> Any:
        """The definition under a new name, once everything that it reads is written."""
        for each in ast.walk(node):
            if isinstance(each, ast.Attribute):
                self.mentions.add(each.attr)
            elif isinstance(each, ast.Constant) and isinstance(each.value, str) and each.value.isidentifier():
                self.mentions.add(each.value)  # for `getattr`
            elif isinstance(each, IMPORTS):
                if isinstance(each, ast.ImportFrom):
                    each.module, each.level = imports.absolute(each, module.get("__package__") or ""), 0
                for origin in [each.module or ""] if isinstance(each, ast.ImportFrom) else [a.name for a in each.names]:
                    if not imports.is_installed(origin, self._installed):
                        raise Unwritable(f"{place} imports {origin} as it runs. Import it at the top of the file")

        def replace(parts: list[str]) -> list[str]:
            if parts[0] not in scope:
                return parts
            wish, *rest = parts
            value = scope[wish]
            while rest and isinstance(value, types.ModuleType) and not self._is_installed(value.__name__):
                value = getattr(value, wish := rest.pop(0), None)
            return [*self._global(value, wish, module, f"{wish}, which {place} reads,").split("."), *rest]

        node.name = name
        return with_globals(node, replace)

    def _global(self, value: Any, wish: str, module: dict[str, Any], place: str) -> str:
        """A dotted name for it."""
        origin = module.get("__name__", "")
        if known := self._names.get(id(value)) or self._names.get((origin, wish, id(value))):
            return known
        if isinstance(value, types.ModuleType) and self._is_installed(value.__name__):
            return self._import(value, value.__name__, "", wish)
        if inspect.isfunction(value) and value.__module__ == origin:  # a layer's own helper, even in a package
            return self._define(value, wish)
        if isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
            return self.value(value, place)
        if self._is_installed(origin) and module.get(wish) is value and not isinstance(value, int | float | str | None):
            return self._import(value, origin, wish, wish)
        expression = self.value(value, place)
        name = self.name(wish, (origin, wish, id(value)))
        self._definitions += ast.parse(f"{name} = {expression}").body
        return name

    def _is_installed(self, module: str) -> bool:
        """By where it was really imported from, since the user's may have a package's name."""
        file = getattr(sys.modules.get(module), "__file__", None)
        if module.partition(".")[0] in ("torch", *sys.stdlib_module_names):
            return True
        return bool(file and any(Path(file).is_relative_to(folder) for folder in self._installed))


class _WithoutAnnotations(ast.NodeTransformer):
    """They would bring in imports that nothing else needs."""

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.Assign([node.target], node.value) if node.value else ast.Pass()


def _function_node(function: types.FunctionType) -> ast.FunctionDef:
    code = function.__code__
    found = [
        node
        for node in _starting_at(function, code.co_firstlineno)
        if isinstance(node, ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef)
    ]
    if len(found) != 1:
        raise Unwritable(f"the source of {function.__qualname__} cannot be told from what else is on its line")
    node: ast.AST = copy.deepcopy(found[0])
    if isinstance(node, ast.Lambda):
        node = ast.parse(f"def _({ast.unparse(node.args)}): return {ast.unparse(node.body)}").body[0]
    assert isinstance(node, ast.FunctionDef)
    return node


def _class_node(kind: type) -> ast.ClassDef:
    for node in _starting_at(kind, _found(kind)[1] + 1):
        if isinstance(node, ast.ClassDef):
            return copy.deepcopy(node)
    raise Unwritable(f"the source of {kind.__qualname__} has changed since it was imported")


def _starting_at(defined: Any, line: int) -> list[ast.AST]:
    return _by_first_line("".join(_found(defined)[0])).get(line, [])


def _found(defined: Any) -> tuple[list[str], int]:
    try:
        return inspect.findsource(defined)
    except (OSError, TypeError):
        raise Unwritable(f"Python has not kept the source of {defined.__qualname__}. Define it in a file") from None


@functools.lru_cache(maxsize=16)
def _by_first_line(source: str) -> dict[int, list[ast.AST]]:
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            found.setdefault([*getattr(node, "decorator_list", ()), node][0].lineno, []).append(node)
    return found
