"""The source of the layers and functions that a problem imports from installed packages, for its prompt.

Files are read and never imported: a problem may be a stranger's, and importing a module runs it.
"""

import ast
import copy
import functools
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from kernelbench_env.errors import InputError
from kernelbench_env.problems import imports
from kernelbench_env.problems.names import dotted
from kernelbench_env.system.resources import read_text

MAX_CHARS = 24_000

_WELL_KNOWN = {"torch", "numpy", "einops", "scipy", "triton", *sys.stdlib_module_names}


class _Definition(NamedTuple):
    module: str
    node: ast.ClassDef | ast.FunctionDef


class _Module(NamedTuple):
    defined: dict[str, ast.ClassDef | ast.FunctionDef]
    imported: dict[str, str]
    starred: list[str]


@functools.lru_cache(maxsize=256)
def imported_code(source: str) -> str:
    """Those that it names come first, and then what they use, as far as `MAX_CHARS` allows."""
    try:
        tree = _parsed(source)
        outline = _outline(tree, "")
        if {path.partition(".")[0] for path in (*outline.imported.values(), *outline.starred)} <= _WELL_KNOWN:
            return ""
        pending = list(_used(tree, outline, ""))
        shown: dict[_Definition, str] = {}
        for found in pending:
            if found in shown:
                continue
            text = f"# From {found.module}\n{_without_docstrings(found.node)}"
            if sum(map(len, shown.values())) + len(text) <= MAX_CHARS:
                shown[found] = text
                pending += _used(found.node, _read(found.module), found.module)
    except RecursionError:
        return ""
    return "\n\n\n".join(shown.values())


def _used(code: ast.AST, module: _Module, name: str) -> Iterator[_Definition]:
    """Decorators, and what a package takes from its other files apart from layers, are mostly plumbing."""
    decorators = [each for node in ast.walk(code) for each in getattr(node, "decorator_list", ())]
    skipped = {node for each in decorators for node in ast.walk(each)}
    for parts in dict.fromkeys(tuple(dotted(node)) for node in ast.walk(code) if node not in skipped):
        for found in _meant(parts, module, name):
            if _is_layer(found) or (isinstance(found.node, ast.FunctionDef) and name in ("", found.module)):
                yield found


def _is_layer(found: _Definition) -> bool:
    if not isinstance(found.node, ast.ClassDef):
        return False
    bases = (
        base for each in found.node.bases for base in _meant(tuple(dotted(each)), _read(found.module), found.module)
    )
    own = any(isinstance(each, ast.FunctionDef) and each.name == "forward" for each in found.node.body)
    return own or any(_is_layer(base) for base in bases if base != found)


def _meant(parts: tuple[str, ...], module: _Module, name: str) -> list[_Definition]:
    """What a dotted name stands for in a module. The problem itself has no `name`."""
    if not parts or parts[0] in module.defined:
        return [_Definition(name, module.defined[parts[0]])] if name and len(parts) == 1 else []
    if parts[0] in module.imported:
        paths = [".".join([module.imported[parts[0]], *parts[1:]])]
    else:
        paths = [".".join([starred, *parts]) for starred in module.starred if not name]
    return [found for path in paths if (found := _find(path, frozenset()))]


@functools.lru_cache(maxsize=1024)
def _find(path: str, visited: frozenset[str]) -> _Definition | None:
    origin, _, name = path.rpartition(".")
    if not origin or path in visited or origin.partition(".")[0] in _WELL_KNOWN:
        return None
    text = _text(origin)
    if name not in text and "import *" not in text:  # which spares parsing every model of transformers
        return None
    module = _read(origin)
    if name in module.defined:
        return _Definition(origin, module.defined[name])
    further = [module.imported[name]] if name in module.imported else [f"{each}.{name}" for each in module.starred]
    return next(filter(None, (_find(each, visited | {path}) for each in further)), None)


def _text(module: str) -> str:
    file = imports.located(module, _folders())
    try:
        return read_text(file) if file else ""
    except InputError:
        return ""


_folders = functools.cache(imports.installed_folders)


@functools.cache
def _read(module: str) -> _Module:
    file = imports.located(module, _folders())
    return _outline(_parsed(_text(module)), imports.package_of(module, file) if file else "")


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, MemoryError):
        return ast.Module([], [])


def _outline(tree: ast.Module, package: str) -> _Module:
    module = _Module(
        {each.name: each for each in tree.body if isinstance(each, ast.ClassDef | ast.FunctionDef)}, {}, []
    )
    for node in ast.walk(tree):  # lazy packages name their contents only under `if TYPE_CHECKING`
        if isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                module.imported[alias.asname or first] = alias.name if alias.asname else first
        elif isinstance(node, ast.ImportFrom):
            origin = imports.absolute(node, package)
            module.starred.extend(origin for alias in node.names if alias.name == "*")
            module.imported.update({alias.asname or alias.name: f"{origin}.{alias.name}" for alias in node.names})
    return module


def _without_docstrings(definition: ast.stmt) -> str:
    definition = copy.deepcopy(definition)
    for node in ast.walk(definition):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(definition)
