"""Just enough reading of C++ to cut it up. Every edit keeps the line numbers."""

import re
from collections.abc import Iterable

_LITERAL = re.compile(
    r"""
      //(?:\\\n|[^\n])*
    | /\*(?s:.*?)(?:\*/|\Z)
    | \b(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\((?s:.*?)(?:\)(?P=fence)"|\Z)
    | (?P<number>\b\d(?:[\w.]|'\w)*)
    | "(?:\\(?s:.)|[^"\\\n])*+(?:"|(?P<open>))
    | '(?:\\(?s:.)|[^'\\\n])*+(?:'|(?P<open_char>))
    """,
    re.VERBOSE,
)
DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?P<word>\w*)(?:\\\n|[^\n])*", re.MULTILINE)
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](?P<header>[^<>"\n]+)[>"]', re.MULTILINE)
WORD = re.compile(r"\b[A-Za-z_]\w*")

Edit = tuple[int, int, str]


class NotUnderstood(Exception):
    """The fast path cannot vouch for this code, so the stock build decides."""


def masked(text: str) -> str:
    """The same text with comments and the insides of literals turned to spaces. An unclosed literal opens with `."""

    def mask(match: re.Match[str]) -> str:
        if match["number"]:
            return match[0]
        spaces = blank(match[0], keep_splices=True)
        if match[0].startswith("/"):
            return spaces
        if match["open"] is not None or match["open_char"] is not None:
            return "`" + spaces[1:]
        return f'"{spaces[1:-1]}"'

    return _LITERAL.sub(mask, text)


def blank(text: str, keep_splices: bool = False) -> str:
    return re.sub(r"(?!\\\n)[^\n]" if keep_splices else r"[^\n]", " ", text)


def words(code: str) -> set[str]:
    return set(WORD.findall(code))


def defined_macros(code: str) -> set[str]:
    return set(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", code, re.MULTILINE))


def includes(text: str) -> list[re.Match[str]]:
    """The #include lines that are not commented out."""
    code = masked(text)
    return [match for match in INCLUDE.finditer(text) if "#" in code[match.start() : match.end()]]


def edited(text: str, edits: Iterable[Edit]) -> str:
    """Replaces spans that do not overlap. A replacement is padded to as many lines as it replaces."""
    parts, done = [], 0
    for start, end, replacement in sorted(edits):
        if start < done:
            raise NotUnderstood("overlapping edits")
        missing = text.count("\n", start, end) - replacement.count("\n")
        parts += [text[done:start], replacement, "\n" * missing]
        done = end
    return "".join([*parts, text[done:]])


def closing(code: str, start: int) -> int:
    """The index just past the bracket that closes the one at `start`. A `<` or `>` in parentheses is an operator."""
    opener = code[start]
    closer = {"(": ")", "<": ">", "{": "}"}[opener]
    depth = parentheses = 0
    for match in re.compile("[<>()]" if opener == "<" else f"[{opener}{closer}]").finditer(code, start):
        if match[0] not in (opener, closer):
            parentheses += 1 if match[0] == "(" else -1
        elif not parentheses:
            depth += 1 if match[0] == opener else -1
            if depth == 0:
                return match.end()
    raise NotUnderstood(f"{opener} is not closed")
