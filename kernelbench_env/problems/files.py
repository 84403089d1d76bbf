"""Problems that are Python files: the user's own and the starter pack. None is executed here."""

import ast
import contextlib
import difflib
import warnings
from collections.abc import Iterator
from pathlib import Path

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.beside import Beside
from kernelbench_env.problems.names import DEFINITIONS
from kernelbench_env.system.resources import read_text

MAX_SOURCE_CHARS = 1_000_000

_STARTER_FOLDER = Path(__file__).parent / "starter"
_REQUIRED_NAMES = ("Model", "get_inputs", "get_init_inputs")


def starter_problems(name: str | None = None) -> list[Problem]:
    """The whole starter pack, or the one problem of that name."""
    paths = {path.stem: path for path in sorted(_STARTER_FOLDER.glob("*.py"))}
    if name is not None and name not in paths:
        close = difflib.get_close_matches(name, paths, n=1)
        hint = f"Did you mean starter/{close[0]}?" if close else f"The pack has: {', '.join(paths)}."
        raise InputError(f"There is no problem starter/{name}. {hint}")
    names = list(paths) if name is None else [name]
    return [Problem(id=f"starter/{stem}", name=stem, source=read_text(paths[stem])) for stem in names]


def problems_at(path: Path) -> dict[Problem, Path]:
    """The problem in a file, or every problem under a folder, each with its file. Modules that they import are not."""
    paths = files_under(path, ".py") if path.is_dir() else [path]
    if not paths:
        raise InputError(f"There are no .py problem files under {path}.")
    folders = {folder: Beside(folder) for folder in {file.parent for file in paths}}
    problems, faults = {}, {}
    for file in paths:
        try:
            source = read_text(file)
            with contextlib.suppress(NotAProblem):  # which the next line reports
                source = folders[file.parent].written_in(source, parsed(source), file)
            check_source(source, str(file))
            problems[Problem(id=file.name, name=file.stem, source=source)] = file
        except InputError as error:
            faults[file] = error
    imported = {file for beside in folders.values() for file in beside.imported}
    if unexcused := [error for file, error in faults.items() if file not in imported or not problems]:
        raise unexcused[0]
    return problems


def files_under(folder: Path, suffix: str) -> list[Path]:
    """In a fixed order, leaving out files and folders whose names start with a dot or an underscore."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() == suffix
        and not path.is_dir()
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    )


def check_source(source: str, origin: str) -> None:
    """Raises InputError unless the source is Python that defines what a problem needs."""
    try:
        require_names(defined_names(parsed(source)))
    except NotAProblem as error:
        raise InputError(f"{origin} is not a problem: {error}{error.detail}.") from None


class NotAProblem(Exception):
    """The message is the kind of fault, by which a corpus's bad rows are counted."""

    def __init__(self, fault: str, detail: str = "") -> None:
        super().__init__(fault)
        self.detail = detail


def parsed(source: str) -> ast.Module:
    if len(source) > MAX_SOURCE_CHARS:
        raise NotAProblem(f"it is longer than {MAX_SOURCE_CHARS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):  # such as invalid escapes in a docstring
            return ast.parse(source)
    except SyntaxError as error:
        raise NotAProblem("it is not valid Python", f" ({error.msg}, line {error.lineno})") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise NotAProblem("it is not valid Python", f" ({str(error) or 'it is nested too deeply'})") from None


def defined_names(module: ast.Module) -> set[str]:
    try:
        return set(_top_level_names(module))
    except RecursionError:
        raise NotAProblem("it is not valid Python", " (it is nested too deeply)") from None


def require_names(defined: set[str]) -> None:
    if missing := [name for name in _REQUIRED_NAMES if name not in defined]:
        hint = ". It defines ModelNew, so it looks like a solution" if "ModelNew" in defined else ""
        raise NotAProblem(f"it does not define {', '.join(missing)}", hint)


def _top_level_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, DEFINITIONS):
            yield child.name
        elif isinstance(child, ast.alias):
            yield child.asname or child.name
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        else:
            yield from _top_level_names(child)
