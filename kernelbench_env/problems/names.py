"""Which global names Python source binds and reads, and renaming them. Nothing is executed."""

import ast
import builtins
import dis
import inspect
import itertools
import keyword
import re
from collections.abc import Callable, Container, Sequence
from types import CodeType
from typing import NamedTuple, TypeVar, cast

Node = TypeVar("Node", bound=ast.AST)

IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
ALWAYS_BOUND = {*dir(builtins), "__file__", "__builtins__", "__annotations__"}
PROBLEM_NAMES = ("Model", "get_inputs", "get_init_inputs", "get_workloads")

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*DEFINITIONS, ast.Lambda, *_COMPREHENSIONS)


class Names(NamedTuple):
    bound: set[str]
    wanted: set[str]  # read, and not bound by then
    modules: set[str]


def on_import(module: ast.Module) -> list[ast.stmt]:
    """The statements that importing it runs."""
    statements = []
    for each in module.body:
        if isinstance(each, ast.If) and ast.unparse(each.test) == "__name__ == '__main__'":
            statements += each.orelse
        else:
            statements.append(each)
    return statements


def providing(wanted: set[str], statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that bind these names, and those that they need in turn."""
    names = [names_in([each]) for each in statements]
    while more := {name for each in names if each.bound & wanted for name in each.wanted} - wanted:
        wanted = wanted | more
    return [statement for statement, each in zip(statements, names, strict=True) if each.bound & wanted]


def names_in(statements: Sequence[ast.stmt]) -> Names:
    """From the bytecode, where the compiler has settled each name's scope, and the order of reading and binding."""
    names, read_later = Names(set(), set(), set()), set[str]()

    def visit(code: CodeType, local: set[str], runs_later: bool) -> None:
        for step in dis.get_instructions(code):
            if isinstance(step.argval, CodeType):  # a function's body, or a class's, which runs at once
                visit(step.argval, set(), runs_later or bool(step.argval.co_flags & inspect.CO_OPTIMIZED))
            elif step.opname in ("STORE_NAME", "STORE_GLOBAL"):
                (local if step.opname == "STORE_NAME" else names.bound).add(step.argval)
            elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and not (
                step.argval in local or step.argval in names.bound
            ):
                (read_later if runs_later else names.wanted).add(step.argval)
            elif step.opname == "IMPORT_NAME":
                names.modules.add(step.argval)

    module = ast.fix_missing_locations(ast.Module([*statements], []))
    visit(compile(module, "source", "exec"), names.bound, runs_later=False)
    return names._replace(wanted=(names.wanted | (read_later - names.bound)) - ALWAYS_BOUND)


def free_name(wish: str, taken: Container[str]) -> str:
    """An identifier like `wish`."""
    stem = re.sub(r"\W|^(?=\d)|^$", "_", wish, flags=re.ASCII)
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if not (name in taken or name in ALWAYS_BOUND or keyword.iskeyword(name)))


def dotted(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`. Any other expression has none."""
    if isinstance(node, ast.Attribute) and (parts := dotted(node.value)):
        return [*parts, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def with_globals(node: Node, replace: Callable[[list[str]], list[str]]) -> Node:
    """Changes the tree: each global name, with the attributes that follow it, becomes what `replace` gives."""
    return cast(Node, _Replacer(replace).visit(node))


def as_source(statements: Sequence[ast.stmt]) -> str:
    """With two blank lines around each definition."""
    text, apart = "", False
    for each in statements:
        defines = isinstance(each, DEFINITIONS)
        text += "\n\n" * bool(text and (apart or defines)) + ast.unparse(ast.fix_missing_locations(each)) + "\n"
        apart = defines
    return text


class _Replacer(ast.NodeTransformer):
    def __init__(self, replace: Callable[[list[str]], list[str]]) -> None:
        self._replace = replace
        self._enclosing: set[str] = set()  # a class's names are hidden from the scopes within it
        self._local: set[str] = set()

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Name | ast.Attribute) and (parts := dotted(node)) and parts[0] not in self._local:
            first, *attributes = self._replace(parts)
            new: ast.Name | ast.Attribute = ast.Name(first, ast.Load())
            for attribute in attributes:
                new = ast.Attribute(new, attribute, ast.Load())
            new.ctx = node.ctx
            return ast.copy_location(new, node)
        if isinstance(node, ast.Global):
            node.names = [self._replace([name])[0] for name in node.names]
        if not isinstance(node, _SCOPES):
            return self.generic_visit(node)
        if isinstance(node, _COMPREHENSIONS):
            self._within(node, _bound([each.target for each in node.generators]), node._fields)
            return node
        self._fields(node, [field for field in node._fields if field != "body"])  # decorators, defaults and bases
        self._within(node, _bound([node.body] if isinstance(node, ast.Lambda) else node.body) | _taken(node), ["body"])
        return node

    def _within(self, scope: ast.AST, names: set[str], fields: Sequence[str]) -> None:
        outside = self._enclosing, self._local
        self._local = self._enclosing | names
        if not isinstance(scope, ast.ClassDef):
            self._enclosing = self._local
        self._fields(scope, fields)
        self._enclosing, self._local = outside

    def _fields(self, node: ast.AST, fields: Sequence[str]) -> None:
        for field in fields:
            if isinstance(value := getattr(node, field, None), list):
                setattr(node, field, [self.visit(each) for each in value])
            elif isinstance(value, ast.AST):
                setattr(node, field, self.visit(value))


def _taken(scope: ast.AST) -> set[str]:
    """A function's parameters."""
    if not isinstance(arguments := getattr(scope, "args", None), ast.arguments):
        return set()
    return {each.arg for each in ast.iter_child_nodes(arguments) if isinstance(each, ast.arg)}


def _bound(body: Sequence[ast.AST]) -> set[str]:
    """The local names of a scope with this body."""
    bound, shared, pending = set[str](), set[str](), list(body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
            bound.add(node.name)
        elif isinstance(node, ast.Global):
            shared.update(node.names)
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)
    return bound - shared
