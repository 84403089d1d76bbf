"""Pieces of a problem's source, for those that we write ourselves."""

import textwrap
from collections.abc import Sequence

Value = bool | int | float | str | None


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def function(signature: str, body: Sequence[str]) -> str:
    return "\n".join([f"def {signature}:", *indented(body)])


def workloads_function(names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Each row has the code of a value for every name. As a table, it takes few of a prompt's tokens."""
    items = " ".join(f"{row[0]}," if len(names) == 1 else f"({','.join(row)})," for row in rows)
    lines = textwrap.wrap(items, 108, break_long_words=False, break_on_hyphens=False)
    table = [f"rows = [{lines[0][:-1]}]"] if len(lines) == 1 else ["rows = [", *indented(lines), "]"]
    pairs = ", ".join(f'"{name}": {name}' for name in names)
    return function("get_workloads()", [*table, f"return [{{{pairs}}} for {', '.join(names)} in rows]"])
