"""From compiler output to a few errors at the submission's own line numbers."""

import re
from collections.abc import Mapping, Sequence

from pydantic import BaseModel, ConfigDict

MAX_ERRORS = 4
_MAX_CHARS = 300
_PLACE = r"(?P<file>[^\s:()]+)(?::(?P<line>\d+)(?::\d+)?|\((?P<nvcc_line>\d+)\))"
_ERROR = re.compile(rf"{_PLACE}: (?:fatal |catastrophic )?error(?: #[\w-]+)?: (?P<text>.*)")
_CONTEXT = re.compile(
    rf"(?:In file included from |\s+from )?{_PLACE}(?:[:,]$|: +(?:required from|note: in expansion of macro))"
)
_UNPLACED = re.compile(r"\b(?:error|fatal)\b *:|undefined reference|multiple definition|cannot find|memory exhausted")
_NOISE = re.compile(r"ld returned|^\[\d+/\d+\]|^Error building extension|^FAILED|^ninja: build stopped|^\s")
_FOLDERS = re.compile(r"(?<![\w.>)\]])/(?:[\w.+@-]+/)+")
# What the compiler drivers say when one of their passes was killed.
KILLED = re.compile(
    r"^[\w+.-]+: (?:fatal|internal compiler) error: (?:Killed|Terminated|Interrupt|Hangup) signal"
    r"|^collect2: fatal error: ld terminated with signal (?:1|2|9|15)\b"
    r"|^nvcc error +: .* died due to signal (?:1|2|9|15)\b"
    r"|^(?:Killed|Terminated)$",
    re.MULTILINE,
)


class Diagnostic(BaseModel):
    model_config = ConfigDict(frozen=True)

    text: str
    file: str = ""
    line: int = 0


def parse(output: str, files: Mapping[str, str]) -> tuple[Diagnostic, ...]:
    """The first errors. One inside a library's header is placed at the submission's line that led to it."""
    lines = [line[:2000] for line in output.splitlines()]
    errors: list[Diagnostic] = []
    led_here: tuple[str, int] = ("", 0)
    for index, line in enumerate(lines):
        if match := _ERROR.match(line):
            place = _own_place(match, files) or _expansion(lines[index + 1 : index + 40], files) or led_here
            errors.append(Diagnostic(text=_clean(match["text"]), file=place[0], line=place[1]))
        elif match := _CONTEXT.match(line):
            led_here = _own_place(match, files) or led_here
        elif _UNPLACED.search(line) and not _NOISE.search(line):
            errors.append(Diagnostic(text=_clean(line)))
        if len(set(errors)) == MAX_ERRORS:
            break
    last_words = next((line for line in reversed(lines) if line and not _NOISE.search(line)), "the compiler failed")
    return tuple(dict.fromkeys(errors)) or (Diagnostic(text=_clean(last_words)),)


def names_an_error(output: str) -> bool:
    """Whether the output gives a cause of failure other than a kill."""
    lines = (line[:2000] for line in output.splitlines())
    return any(not KILLED.match(line) and _UNPLACED.search(line) and not _NOISE.search(line) for line in lines)


def render(errors: Sequence[Diagnostic], files: Mapping[str, str], source: str) -> str:
    """The message for the model. `source` is the Python file that held the text of `files`."""
    parts = []
    for error in errors:
        lines = files.get(error.file, "").split("\n")
        if not error.file or not 0 < error.line <= len(lines):
            parts.append(error.text)
            continue
        number = line_in(source, files[error.file], error.line)
        place = f"line {number}" if number else f"{error.file}:{error.line}"
        parts.append(f"{place}: error: {error.text}\n    {lines[error.line - 1].strip()[:160]}".rstrip())
    return "\n".join(parts)


def line_in(source: str, text: str, line: int) -> int | None:
    """The line of the Python file `source` that holds this line of `text`."""
    lines, python_lines = ([_squeezed(each) for each in whole.split("\n")] for whole in (text, source))
    return _find(lines, line - 1, python_lines) if 0 < line <= len(lines) else None


def _own_place(match: re.Match[str], files: Mapping[str, str]) -> tuple[str, int] | None:
    name = match["file"].rpartition("/")[2]
    return (name, int((match["line"] or match["nvcc_line"])[:9])) if name in files else None


def _expansion(following: Sequence[str], files: Mapping[str, str]) -> tuple[str, int] | None:
    for line in following:
        if _ERROR.match(line):
            break
        if "in expansion of macro" in line and (match := _CONTEXT.match(line)) and (place := _own_place(match, files)):
            return place
    return None


def _clean(text: str) -> str:
    text = _FOLDERS.sub("", text).strip()
    return text if len(text) <= _MAX_CHARS else text[: _MAX_CHARS - 3] + "..."


def _squeezed(line: str) -> str:
    """Without what a Python literal spells differently: escapes, an f-string's doubled braces, indentation."""
    return re.sub(r"([{}])\1+", r"\1", re.sub(r"[\s\\]", "", line))


def _find(lines: Sequence[str], index: int, python_lines: Sequence[str]) -> int | None:
    """The Python line that holds `lines[index]`. Of several, the one whose neighbours agree best."""

    def agreement(candidate: int) -> int:
        offsets = range(-min(index, candidate, 60), min(len(lines) - index, len(python_lines) - candidate, 60))
        return sum(bool(lines[index + o]) and lines[index + o] in python_lines[candidate + o] for o in offsets)

    candidates = [number for number, line in enumerate(python_lines) if lines[index] and lines[index] in line]
    if candidates:
        return max(candidates[:200], key=agreement) + 1
    # An f-string may have filled something in, so go by the nearest line above that is found as written.
    for above in range(index - 1, max(index - 4, -1), -1):
        found = [number for number, line in enumerate(python_lines) if len(line) > 8 and line == lines[above]]
        if len(found) == 1 and (number := found[0] + index - above) < len(python_lines):
            return number + 1 if python_lines[number][:4] == lines[index][:4] else None
    return None
