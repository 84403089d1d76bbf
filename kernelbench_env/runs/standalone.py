"""Gives a submission what it took from its problem, whose names a runner puts in scope, so that it runs on its own.

Nothing is executed. Pass only code that was graded `correct`: a runner has then shown that compiling it ends.
"""

import ast
import builtins
import dis
import inspect
import warnings
from collections.abc import Callable, Sequence
from types import CodeType
from typing import NamedTuple

_IMPORTS = (ast.Import, ast.ImportFrom)
_ALWAYS_BOUND = {*dir(builtins), "__file__", "__builtins__", "__annotations__"}


class _Names(NamedTuple):
    bound: set[str]
    wanted: set[str]  # read, and not bound by then
    modules: set[str]


def standing_alone(code: str, problem_source: Callable[[], str | None]) -> str | None:
    """The code, with any imports and definitions that it lacks. None if no such file is sure to do the same.

    The problem is asked for only if the code lacks something, since that may take a download.
    """
    with warnings.catch_warnings(action="ignore"):  # of escapes in its strings, and the like
        try:
            return _completed(code, problem_source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # another version of Python graded it
            return None


def _completed(code: str, problem_source: Callable[[], str | None]) -> str | None:
    body = _statements(code)
    names = _names(body)
    if "problem" in names.modules:  # which exists only in a runner
        return None
    if not names.wanted:
        return code
    if (source := problem_source()) is None:
        return None
    imported = _names([each for each in body if isinstance(each, _IMPORTS)]).bound
    taken = _providing(names.wanted, _statements(source))
    imports = [each for each in taken if isinstance(each, _IMPORTS)]
    definitions = [each for each in taken if not isinstance(each, _IMPORTS)]
    # The problem's code had globals of its own, and would now see the submission's.
    read = {name for each in definitions for name in _names([each]).wanted}
    if (read & names.bound) - (imported & _names(imports).bound):
        return None

    head = body[: next((n for n, each in enumerate(body) if not _is_preamble(each)), len(body))]
    present = _names(head).bound
    added = [ast.unparse(each) + "\n" for each in imports if _names([each]).bound - present]
    added += ["\n" + ast.unparse(each) + "\n" for each in definitions]
    lines, at = code.split("\n"), (head[-1].end_lineno or 0) if head else 0
    whole = "".join(f"{line}\n" for line in lines[:at]) + "".join(added) + "\n".join(lines[at:])
    return None if _names(_statements(whole)).wanted & _names(taken).bound else whole


def _is_preamble(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, _IMPORTS)


def _statements(code: str) -> list[ast.stmt]:
    """Those that importing it runs."""
    statements = []
    for each in ast.parse(code).body:
        if isinstance(each, ast.If) and ast.unparse(each.test) == "__name__ == '__main__'":
            statements += each.orelse
        else:
            statements.append(each)
    return statements


def _providing(wanted: set[str], statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that bind these names, and those that they need in turn."""
    names = [_names([each]) for each in statements]
    while more := {name for each in names if each.bound & wanted for name in each.wanted} - wanted:
        wanted = wanted | more
    return [statement for statement, each in zip(statements, names, strict=True) if each.bound & wanted]


def _names(statements: Sequence[ast.stmt]) -> _Names:
    """From the bytecode, where the compiler has settled each name's scope, and the order of reading and binding."""
    names, read_later = _Names(set(), set(), set()), set[str]()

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

    visit(compile(ast.Module([*statements], []), "submission", "exec"), names.bound, runs_later=False)
    return names._replace(wanted=(names.wanted | (read_later - names.bound)) - _ALWAYS_BOUND)
