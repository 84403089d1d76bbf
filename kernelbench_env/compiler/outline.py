"""The top-level declarations of a .cu file, and which processor each is for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kernelbench_env.compiler.cpp_text import NotUnderstood, closing, words

ATTRIBUTE = re.compile(r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__|__align__|alignas)\s*(?=\()")
_ATTRIBUTE_OR_PARENTHESIS = re.compile(rf"{ATTRIBUTE.pattern}|(?=\()")
_TEMPLATE = re.compile(r"\s*template\s*(?=<)")
_SCOPE = re.compile(r'\s*(?:(?:inline\s+)?namespace\b[\w:\s]*|extern\s*"\s*"\s*)')
_PAIRS = {")": "(", "]": "[", "}": "{"}


class Unbalanced(Exception):
    """The brackets or quotes do not pair up."""

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True)
class Item:
    """One declaration. `code` is masked and free of directives; `body` is where its first brace is in `code`."""

    start: int
    code: str
    body: int | None

    @property
    def end(self) -> int:
        return self.start + len(self.code)

    @property
    def head(self) -> str:
        return self.code[: self.body]

    @cached_property
    def signature(self) -> str:
        """The head without template parameters, attributes and whatever is between parentheses."""
        head, parts, done = self.head, [], 0
        while template := _TEMPLATE.match(head, done):
            done = closing(head, template.end())
        while opening := _ATTRIBUTE_OR_PARENTHESIS.search(head, done):
            parts += [head[done : opening.start()], " " if opening[0] else "()"]
            done = closing(head, opening.end())
        return re.sub(r"\boperator\s*[^\w\s(]+", "operator", "".join([*parts, head[done:]])).strip()

    @cached_property
    def function(self) -> str | None:
        """Its name, if it declares or defines a function."""
        before, parenthesis, _ = self.signature.partition("(")
        if not parenthesis or "=" in before or re.match(r"(?:typedef|using|static_assert)\b", before):
            return None
        name = re.search(r"\b(\w+)\s*(?:<[^<>]*>\s*)?$", before)
        return name[1] if name else None

    @cached_property
    def words(self) -> set[str]:
        return words(self.code)


def check_balance(code: str) -> None:
    opened: list[re.Match[str]] = []
    for match in re.finditer(r"[()\[\]{}`]", code):
        if match[0] == "`":
            raise Unbalanced("missing terminating quote, or a stray backtick", match.start())
        if match[0] not in _PAIRS:
            opened.append(match)
        elif not opened:
            raise Unbalanced(f"this '{match[0]}' closes nothing", match.start())
        elif (last := opened.pop())[0] != _PAIRS[match[0]]:
            place = match if last[0] == "{" else last
            raise Unbalanced(f"this '{place[0]}' has no partner", place.start())
    if opened:
        raise Unbalanced(f"this '{opened[-1][0]}' is never closed", opened[-1].start())


def outline(code: str, offset: int = 0) -> Iterator[Item]:
    """The items of balanced code. Namespaces are entered, and their own braces belong to no item."""
    start, body, depth, is_type = 0, None, 0, False
    for match in re.finditer(r"[(){};]", code):
        symbol = match[0]
        if symbol == "{" and depth == 0 and body is None:
            if _SCOPE.fullmatch(code, start, match.start()):
                start = match.end()
                continue
            body = match.start() - start
        if symbol == "}" and depth == 0:
            if code[start : match.start()].strip():
                raise NotUnderstood("an unfinished declaration")
            start = match.end()
            continue
        depth += (symbol in "({") - (symbol in ")}")
        if depth == 0 and (symbol == ";" or (symbol == "}" and not is_type)):
            item = Item(offset + start, code[start : match.end()], body)
            is_type = symbol == "}" and not item.function  # or an initialiser: either goes on to a semicolon
            if not is_type:
                yield item
                start, body = match.end(), None
    if code[start:].strip():
        yield Item(offset + start, code[start:], body)
