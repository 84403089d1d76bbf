"""This package's own code as text that runs without the package."""

import ast
from collections.abc import Iterator, Mapping

from kernelbench_env.confinement.host_paths import PACKAGE
from kernelbench_env.problems.names import IMPORTS, as_source, names_in, providing
from kernelbench_env.system.resources import read_text


def embedded(module: str, given: Mapping[str, str] = {}) -> str:
    """A module of `runs.modules`, with what it imports from the package. `given` has source for some of those names."""
    lines = _text(f"{__package__}.{module}").splitlines(keepends=True)
    imports = [each for each in ast.parse("".join(lines)).body if isinstance(each, IMPORTS)]
    wanted = names_in(imports).bound - set(given)
    once = {ast.unparse(each): each for each in _resolved([*imports], wanted)}.values()
    outside = [each for each in once if isinstance(each, IMPORTS)]
    parts = [
        as_source(sorted(outside, key=lambda each: (isinstance(each, ast.ImportFrom), ast.unparse(each)))),
        *(f"{name} = {source}\n" for name, source in given.items()),
        as_source([each for each in once if each not in outside]),
        "".join(lines[imports[-1].end_lineno :]),
    ]
    return "\n".join(parts)


def _resolved(statements: list[ast.stmt], wanted: set[str]) -> Iterator[ast.stmt]:
    needed = providing(wanted, statements)
    read = wanted.union(*(names_in([each]).wanted for each in needed))
    for each in needed:
        if not isinstance(each, ast.ImportFrom):
            yield each
        elif (module := each.module or "").startswith(PACKAGE.name):
            yield from _resolved(ast.parse(_text(module)).body, names_in([each]).bound & read)
        else:
            yield from (ast.ImportFrom(module, [name], 0) for name in each.names if (name.asname or name.name) in read)


def _text(module: str) -> str:
    return read_text(PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py"))
