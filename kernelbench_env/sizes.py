"""The sizes of a problem's inputs that `shapes: varied` and growth may change. Reads its source, and never runs it."""

import ast
import re
import symtable
from collections.abc import Iterator

from kernelbench_env.problem import Problem

Literals = dict[str, int]
"""Whole numbers in a problem's source, by their places as `LINE:COLUMN`."""

_SIZE_FIRST = ("rand", "randn", "randperm", "ones", "zeros", "empty", "full")


def free_sizes(source: str) -> list[str]:
    """The module's whole numbers, and tuples of them, that only `get_inputs` reads, and so no weight depends on."""
    try:
        tree, table = ast.parse(source), symtable.symtable(source, "problem", "exec")
    except (SyntaxError, ValueError, RecursionError):
        return []
    assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
    built_from = {name: _names(node.value) for node in assignments for name in _names(*node.targets)}
    whole = {name for node in assignments if _is_whole(node.value) for name in _names(*node.targets)}
    drawing = {name for scope in table.get_children() if scope.get_name() == "get_inputs" for name in _globals(scope)}
    fixed = {name for scope in table.get_children() if scope.get_name() != "get_inputs" for name in _globals(scope)}
    while more := {source for name in fixed for source in built_from.get(name, ())} - fixed:
        fixed |= more
    return sorted(drawing & whole - fixed)


def has_workloads(source: str) -> bool:
    return bool(re.search(r"^(def )?get_workloads\b", source, re.MULTILINE))


def names_for_inputs(source: str) -> set[str]:
    """The top-level names that a function reads, and no class."""
    read: dict[bool, set[str]] = {False: set(), True: set()}
    for scope in symtable.symtable(source, "problem", "exec").get_children():
        read[isinstance(scope, symtable.Class)] |= _globals(scope)
    return read[False] - read[True]


def ways_to_grow(source: str) -> list[Literals]:
    """Sets of sizes to multiply together, best first: the batch, all leading sizes, and then each free size."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    drawing = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "get_inputs"]
    if not drawing or has_workloads(source):  # which state their own sizes
        return []
    free, shared, own = free_sizes(source), _assigned(tree.body), _assigned(drawing[-1].body)

    def leading(node: ast.expr | None) -> Literals:
        """The literal that a shape starts with. The model may depend on one of the module's only if it is a batch."""
        names: list[str] = []
        while isinstance(node, ast.Tuple | ast.List | ast.Starred | ast.Name):
            if isinstance(node, ast.Name):
                if node.id in names:
                    return {}
                names.append(node.id)
                node = (shared | own).get(node.id)
            else:
                node = node.value if isinstance(node, ast.Starred) else next(iter(node.elts), None)
        outer = [name for name in names if name not in own]
        if outer and outer[0] not in free and not any("batch" in name.lower() for name in outer):
            return {}
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value > 0:
            return {_place(node): node.value}
        return {}

    first = {place: size for shape in _shapes(drawing[-1]) for place, size in leading(shape).items()}
    batch = {place: size for place, size in first.items() if size == next(iter(first.values()))}
    ways = [batch, first, *(leading(ast.Name(name)) for name in free)]
    return [way for n, way in enumerate(ways) if way and way not in ways[:n]]


def resized(problem: Problem, sizes: Literals) -> Problem:
    """With those numbers written into its source, under the same id."""
    if not sizes:
        return problem
    lines = problem.source.encode().splitlines(keepends=True)  # columns count bytes
    found = [node for node in ast.walk(ast.parse(problem.source)) if isinstance(node, ast.Constant)]
    for node in sorted(found, key=lambda node: -node.col_offset):
        if (size := sizes.get(_place(node))) is not None:
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = line[: node.col_offset] + b"%d" % size + line[node.end_col_offset :]
    return problem.model_copy(update={"source": b"".join(lines).decode()})


def _place(node: ast.expr) -> str:
    return f"{node.lineno}:{node.col_offset}"


def _assigned(statements: list[ast.stmt]) -> dict[str, ast.expr]:
    pairs = [(target, node.value) for node in statements if isinstance(node, ast.Assign) for target in node.targets]
    values: dict[str, ast.expr] = {}
    for target, value in pairs:
        unpacked = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            unpacked = list(zip(target.elts, value.elts, strict=False))
        values |= {name.id: part for name, part in unpacked if isinstance(name, ast.Name)}
    return values


def _shapes(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """Of the tensors that it makes, in order."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        name = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        if named := [keyword.value for keyword in call.keywords if keyword.arg == "size"]:
            yield named[0]
        elif call.args and name in (*_SIZE_FIRST, "randint"):
            yield call.args[-1 if name == "randint" else 0]


def _names(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_whole(node: ast.AST) -> bool:
    leaves = [each for each in ast.walk(node) if isinstance(each, ast.Constant | ast.Call | ast.Attribute | ast.Div)]
    return all(isinstance(leaf, ast.Constant) and type(leaf.value) is int for leaf in leaves)


def _globals(scope: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals, scope.get_children()))
