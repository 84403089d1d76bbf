"""The sizes of a problem's inputs that `shapes: varied` may change. Reads its source, and never runs it."""

import ast
import symtable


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


def _names(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_whole(node: ast.AST) -> bool:
    leaves = [each for each in ast.walk(node) if isinstance(each, ast.Constant | ast.Call | ast.Attribute | ast.Div)]
    return all(isinstance(leaf, ast.Constant) and type(leaf.value) is int for leaf in leaves)


def _globals(scope: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals, scope.get_children()))
