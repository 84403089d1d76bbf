"""Gives a submission what it took from its problem, whose names a runner puts in scope, so that it runs on its own.

Nothing is executed. Pass only code that was graded `correct`: a runner has then shown that compiling it ends.
"""

import ast
import warnings
from collections.abc import Callable

from kernelbench_env.problems.names import IMPORTS, names_in, on_import, providing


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
    names = names_in(body)
    if "problem" in names.modules:  # which exists only in a runner
        return None
    if not names.wanted:
        return code
    if (source := problem_source()) is None:
        return None
    imported = names_in([each for each in body if isinstance(each, IMPORTS)]).bound
    taken = providing(names.wanted, _statements(source))
    imports = [each for each in taken if isinstance(each, IMPORTS)]
    definitions = [each for each in taken if not isinstance(each, IMPORTS)]
    # The problem's code had globals of its own, and would now see the submission's.
    read = {name for each in definitions for name in names_in([each]).wanted}
    if (read & names.bound) - (imported & names_in(imports).bound):
        return None

    head = body[: next((n for n, each in enumerate(body) if not _is_preamble(each)), len(body))]
    present = names_in(head).bound
    added = [ast.unparse(each) + "\n" for each in imports if names_in([each]).bound - present]
    added += ["\n" + ast.unparse(each) + "\n" for each in definitions]
    lines, at = code.split("\n"), (head[-1].end_lineno or 0) if head else 0
    whole = "".join(f"{line}\n" for line in lines[:at]) + "".join(added) + "\n".join(lines[at:])
    return None if names_in(_statements(whole)).wanted & names_in(taken).bound else whole


def _is_preamble(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, IMPORTS)


def _statements(code: str) -> list[ast.stmt]:
    return on_import(ast.parse(code))
