"""Writes into a problem what it imports from the modules beside its file. Nothing is executed.

A problem runs without the user's files, and perhaps on another machine, so its source must hold all that it needs. The
modules come to share its globals, and a name that two of them use is changed in one.
"""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelbench_env.errors import InputError
from kernelbench_env.problems import imports
from kernelbench_env.problems.names import (
    DEFINITIONS,
    IMPORTS,
    PROBLEM_NAMES,
    as_source,
    free_name,
    names_in,
    on_import,
    providing,
    with_globals,
)
from kernelbench_env.system.resources import read_text


class Beside:
    """The user's modules that the problems of one folder can import. An installed one of the same name comes first."""

    def __init__(self, folder: Path) -> None:
        self._own, self._installed = [folder, *imports.hidden_folders()], imports.installed_folders()
        self.imported: set[Path] = set()

    def written_in(self, source: str, tree: ast.Module, file: Path) -> str:
        """The source as it is, if it imports none of them."""
        try:
            statements = on_import(tree)
            if not any(self.provides(node) for each in statements for node in ast.walk(each)):
                return source
            with warnings.catch_warnings(action="ignore"):  # of escapes in their strings, and the like
                return _Linker(self).problem(statements, file)
        except SyntaxError as error:
            reason = f"{error.filename}, line {error.lineno}, is not valid Python ({error.msg})"
        except (RecursionError, MemoryError):
            reason = "it is nested too deeply"
        except _Unusable as error:
            reason = str(error)
        raise InputError(f"The modules that {file} imports cannot be written into it: {reason}.")

    def provides(self, node: ast.AST) -> bool:
        if isinstance(node, ast.ImportFrom):
            return bool(node.level) or self.has(node.module or "")
        return isinstance(node, ast.Import) and any(self.has(alias.name) for alias in node.names)

    def has(self, module: str) -> bool:
        return not imports.is_installed(module, self._installed) and self.file_of(module) is not None

    def file_of(self, module: str) -> Path | None:
        file = imports.located(module, self._own) if module else self._own[0]
        if file and not any(file.resolve().is_relative_to(folder.resolve()) for folder in self._own):
            raise _Unusable(f"{file} is a link to a file elsewhere")  # by which a stranger could read any file
        return file


class _Unusable(Exception):
    pass


@dataclass
class _Module:
    name: str
    members: dict[str, "str | _Module"] = field(default_factory=dict)
    """What each of its names is called in the problem, or the user's module that it stands for."""


class _Linker:
    def __init__(self, beside: Beside) -> None:
        self._beside = beside
        self._modules: dict[str, _Module] = {}
        self._unfinished: list[str] = []
        self._meanings: dict[str, object] = dict.fromkeys(PROBLEM_NAMES)
        self._statements: list[ast.stmt] = []

    def problem(self, statements: list[ast.stmt], file: Path) -> str:
        module = _Module(file.name)
        own = self._linked(module, "", statements, keeps_names=True)
        own += [_alias(name, found) for name in PROBLEM_NAMES if (found := module.members.get(name, name)) != name]
        # What only binds a name can go if nothing reads it. Anything else may have effects, as in filling a registry.
        acting = [each for each in self._statements if _acts(each)]
        needed = providing(names_in(_future_first([*acting, *own])).wanted, self._statements)
        whole = _future_first([*(each for each in self._statements if each in acting or each in needed), *own])
        once = {ast.unparse(each): each for each in reversed(whole) if isinstance(each, IMPORTS)}
        return as_source([each for each in whole if not isinstance(each, IMPORTS) or each in once.values()])

    def _module(self, name: str) -> _Module:
        if name in self._unfinished:
            raise _Unusable(f"{' and '.join(self._unfinished[self._unfinished.index(name) :])} import in a circle")
        if name not in self._modules:
            if (file := self._beside.file_of(name)) is None:
                raise _Unusable(f"there is no {name.replace('.', '/')}.py beside it")
            self._unfinished.append(name)
            module = self._modules[name] = _Module(name)
            if file.is_file():
                self._beside.imported.add(file)
                statements = on_import(ast.parse(read_text(file), file))
                linked = self._linked(module, imports.package_of(name, file), statements)
                self._statements += [each for each in linked if not _is_text(each)]
            self._unfinished.pop()
        return self._modules[name]

    def _linked(
        self, module: _Module, package: str, statements: list[ast.stmt], keeps_names: bool = False
    ) -> list[ast.stmt]:
        """Its statements under their new names, without its imports of the user's modules."""
        taker = _Taker(self._beside)
        statements = taker.visit(ast.Module(statements, [])).body
        outside = {name: meaning for each in statements for name, meaning in _imported(each)}
        for name in sorted(names_in(statements).bound):
            meaning = outside.get(name, module.name)
            same = keeps_names or self._meanings.get(name, meaning) == meaning
            module.members[name] = new = name if same else free_name(name, {*self._meanings, *_words(statements)})
            self._meanings[new] = meaning
        rebound = []
        for statement in taker.taken:
            for name, found in self._bound_by(statement, package):
                if isinstance(own := module.members.setdefault(name, found), str) and own != found:
                    rebound.append(_alias(own, found))

        def replace(parts: list[str]) -> list[str]:
            found, rest = module.members.get(parts[0], parts[0]), parts[1:]
            while isinstance(found, _Module):
                if not rest:
                    raise _Unusable(f"{module.name} uses the module {found.name} itself, and not only names in it")
                found = self._member(found, rest.pop(0))
            return [found, *rest]

        for statement in statements:
            _rebind(statement, {name: new for name, new in module.members.items() if isinstance(new, str)})
        return [*rebound, *(with_globals(each, replace) for each in statements if not isinstance(each, ast.Pass))]

    def _bound_by(self, statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, str | _Module]]:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                whole, first = self._module(alias.name), alias.name.partition(".")[0]
                yield (alias.asname, whole) if alias.asname else (first, self._module(first))
                continue
            origin = imports.absolute(statement, package)
            if alias.name == "*":
                yield from ((name, found) for name, found in self._module(origin).members.items() if name[0] != "_")
            else:  # a package's `__init__.py` may import the modules in it
                holder = _Module(origin) if origin in self._unfinished else self._module(origin)
                yield alias.asname or alias.name, self._member(holder, alias.name)

    def _member(self, module: _Module, name: str) -> str | _Module:
        if name in module.members:
            return module.members[name]
        if self._beside.file_of(inner := f"{module.name}.{name}".lstrip(".")):
            return self._module(inner)
        self._module(module.name)  # raises if a circle is the cause
        raise _Unusable(f"{module.name or 'its folder'} does not define {name}")


class _Taker(ast.NodeTransformer):
    """Takes out the imports of the user's modules, wherever they stand."""

    def __init__(self, beside: Beside) -> None:
        self._beside = beside
        self.taken: list[ast.Import | ast.ImportFrom] = []

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        return [self.visit_ImportFrom(ast.Import([alias])) for alias in node.names]

    def visit_ImportFrom(self, node: ast.Import | ast.ImportFrom) -> ast.stmt:
        if not self._beside.provides(node):
            return node
        self.taken.append(node)
        return ast.Pass()


def _imported(statement: ast.stmt) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The names that it imports, each with what it means, which is the same in every module."""
    if isinstance(statement, ast.ImportFrom):
        origin = statement.module
        yield from ((each.asname or each.name, (f"{origin}.{each.name}",)) for each in statement.names)
    elif isinstance(statement, ast.Import):
        for each in statement.names:
            first = each.name.partition(".")[0]
            yield (each.asname, (each.name,)) if each.asname else (first, (first,))


def _rebind(node: ast.AST, new: dict[str, str]) -> None:
    """Renames what top-level definitions and imports bind."""
    if isinstance(node, DEFINITIONS):
        node.name = new.get(node.name, node.name)
    elif isinstance(node, ast.alias):
        if new.get(old := node.asname or node.name.partition(".")[0], old) != old:
            node.name, node.asname = node.name if node.asname else old, new[old]
    else:
        for child in ast.iter_child_nodes(node):
            _rebind(child, new)


def _alias(name: str, found: str | _Module) -> ast.stmt:
    if isinstance(found, _Module):
        raise _Unusable(f"{name} names the module {found.name}, and also something else")
    return ast.parse(f"{name} = {found}").body[0]


def _words(statements: list[ast.stmt]) -> set[str]:
    return {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _future_first(statements: list[ast.stmt]) -> list[ast.stmt]:
    return sorted(statements, key=lambda each: not _is_future(each))


def _acts(statement: ast.stmt) -> bool:
    if isinstance(statement, DEFINITIONS):
        return bool(statement.decorator_list)
    only_binds = isinstance(statement, (*IMPORTS, ast.Assign, ast.AnnAssign)) and names_in([statement]).bound
    return _is_future(statement) or not only_binds
