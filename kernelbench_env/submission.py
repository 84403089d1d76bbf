"""Finds the solution in a completion.

The text is untrusted and is read in the environment's own process. So it is never executed, nor given to Python's
parser, which has no bound on its time. Every pattern here scans a stretch of text a bounded number of times.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

SUBMISSION_FILE = "submission.py"  # what a runner calls the code

_REASONING_NAME = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
# What is left of gpt-oss's channels once a trainer has dropped the special tokens.
_BARE_OPENER, _BARE_CLOSER = r"\Aanalysis(?![ \t_:.,])", "assistantfinal"
_REASONING_TAG = re.compile(
    rf"(?P<open><{_REASONING_NAME}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel>thought"
    rf"|<\|channel\|>analysis|(?-i:{_BARE_OPENER}))"
    rf"|</{_REASONING_NAME}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<channel\|>"
    rf"|<\|channel\|>final<\|message\|>|(?-i:{_BARE_CLOSER})",
    re.IGNORECASE,
)
_TAG_START = re.compile(rf"[<\[◁]|{_BARE_CLOSER}")
_COMMENT_START = re.compile(r"^\s*(?:#|//)|\s(?:#|//)\s")
_LOOK_BACK_CHARS = 200

_FENCE = re.compile(
    r"^[ \t]*+(?:`{3,}+|~{3,}+)[ \t]*+(?:(?:python3?|py) (?=import |from )|[^\n`]*+\n?)"
    r"|(?<!`)`{3,}+\w*+[ \t]*+$\n?"
    r"|(?:^[ \t]*+(?:<pre>)?<(?:code|answer|solution|python)(?: [^>\n]{0,80})?>)[ \t]*+\n?"
    r"|</(?:code|answer|solution|python)>(?:</pre>)?[ \t]*+$\n?",
    re.MULTILINE,
)
_MAX_FENCES_IN_STRINGS = 8
_END_OF_TURN = re.compile(r"<\|(?:im_end|endoftext|eot_id|end|return)\|>|<end_of_turn>|<turn\|>|</s>")

_STRING_OR_COMMENT = re.compile(
    r"#[^\n]*+"
    r"|(?P<long>\"\"\"|''')(?:[^\\\"']++|\\.?|(?!(?P=long)).)*+(?P<end>(?P=long))?"
    r"|(?P<short>[\"'])(?:[^\\\"'\n]++|\\.?|(?!(?P=short))[\"'])*+(?P=short)?",
    re.DOTALL,
)
_MODEL_NEW = re.compile(
    r"^[ \t]*+(?:class[ \t]++ModelNew[ \t]*+(?:[(\[]|:(?![ \t]*+public\b)|$)|ModelNew[ \t]*+=)", re.MULTILINE
)
_FIRST_STATEMENT = re.compile(
    r"^(?:import [\w.]++(?:$|[,;]| as | ++#)|from [\w.]++ import |class \w++[(:]|def \w++\(|@\w|\w++ = )", re.MULTILINE
)
# How a line of Python can start, once strings and comments are blanked.
_PYTHON_LINE = re.compile(
    r"$|[\s@\"(){}\]]|\[(?!\w++\])|\.\.\.|[rRbBfFuU]{1,2}\""
    r"|(?:import|from|class|def|async|if|elif|else|for|while|try|except|finally|with|match|type"
    r"|assert|del|global|raise|pass)\b"
    r"|[^\W\d]\w*+(?:\.\w++)*+(?:[(\[]| *+(?:$|[-+*/|&%@<>^]{0,2}=|[,:][^=]*+=))"
)

_OTHER_CLASS = re.compile(r"^[ \t]*+class[ \t]++(\w{1,80}+)[ \t]*+\([\w. ]{0,40}(?:Module|Model)\b", re.MULTILINE)
_NATIVE = re.compile(r"^[ \t]*+#[ \t]*+include\b|\b__global__\b|\b(?:torch|at)::Tensor\b", re.MULTILINE)
_PYTHON = re.compile(r"^[ \t]*+(?:import \w|from [\w.]++ import |def \w++\()", re.MULTILINE)
_ONLY_INSIDE = "ModelNew is only inside {}, which is not graded. End the reasoning, then give the code."

_NAME_USED = re.compile(r"(?<![\w.])[^\W\d]\w*+(?!=[^=])")
_BINDING = (
    r"(?:(?:def|class) (\w++)|(?:from [\w.]++ )?import (\([^()]*+\)|.++)"
    r"|([\w, ()*]++)(?::[^=\n]++)?=(?!=))"
)
_BOUND_AT_TOP = re.compile(rf"^(?![ \t]){_BINDING}", re.MULTILINE)
_BOUND_ANYWHERE = re.compile(
    rf"^[ \t]*+{_BINDING}|\b(?:for|lambda|as) ([\w, ()]{{1,80}}?)(?: in |:)",
    re.MULTILINE,
)
_PARAMETERS = re.compile(r"\bdef \w++\(([^()]*+)")


@dataclass(frozen=True)
class _Block:
    """The text between two fences. Models leave fences unpaired, so which side is code is told from the text."""

    text: str
    opened: bool
    closed: bool


def strip_reasoning(text: str) -> str:
    """The text without its reasoning.

    Reasoning that is never closed runs to the end. A closing tag alone ends reasoning that the prompt opened.
    """
    kept: list[str] = []
    start: int | None = 0
    for tag in _reasoning_tags(text):
        if start is None:
            start = None if tag["open"] else tag.end()
        elif _is_quoted(text, tag.start()):
            continue
        elif tag["open"]:
            kept.append(text[start : tag.start()])
            start = None
        else:
            kept, start = [], tag.end()
    if start is not None:
        kept.append(text[start:])
    return "\n".join(part for part in kept if part)


def opened_reasoning(prompt: str) -> str:
    """The tag with which a rendered prompt ends, if it opens the reasoning, so that the completion lacks it."""
    tags = (tag for tag in _reasoning_tags(prompt) if tag["open"])
    return next((prompt[tag.start() :] for tag in tags if prompt[tag.end() :].strip() in ("", "<|message|>")), "")


def extract_code(completion: str) -> str | None:
    """The Python that defines `ModelNew`, or None where the answer has none outside its reasoning.

    Of several versions, the last finished one counts. Code that is broken or cut off is returned as it is.
    """
    text = completion.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "ModelNew" not in text:
        return None
    if _is_plain_python(text):
        return text if _MODEL_NEW.search(text) else None
    blocks = list(_blocks(_without_end_of_turn(strip_reasoning(text))))
    versions = [index for index, block in enumerate(blocks) if _MODEL_NEW.search(block.text)]
    if not versions:
        return None
    chosen = next((index for index in reversed(versions) if _is_finished(blocks[index])), versions[-1])
    return _with_missing_parts(blocks, chosen)


def why_no_code(completion: str) -> str:
    """For a completion in which `extract_code` finds nothing: the slip, in words for the model."""
    text = completion.replace("\r\n", "\n").replace("\r", "\n")
    answer = strip_reasoning(text)
    tags = list(_reasoning_tags(text))
    ended = next((tag.end() for tag in reversed(tags) if not tag["open"]), 0)
    if tags and tags[-1]["open"] and not _is_quoted(text, tags[-1].start()):
        if _MODEL_NEW.search(text[:ended]):
            return _ONLY_INSIDE.format("the reasoning")
        if _MODEL_NEW.search(text[ended:]):
            return _ONLY_INSIDE.format("reasoning that never ends")
        return "The reasoning never ends, so there is no answer. End it sooner, then give the code."
    first, *others = _blocks(answer)
    # Where code comes before any fence, the fence that is missing is the opening one.
    if len(others) % 2 and not (_PYTHON.search(first.text) or _NATIVE.search(first.text)):
        return "The answer is cut off inside a code block, before any class ModelNew. Keep it shorter."
    if classes := _OTHER_CLASS.findall(answer):
        name = next((name for name in reversed(classes) if name != "Model"), "Model")  # that may be the reference
        return f"The class is named {name}. It must be named ModelNew."
    if _MODEL_NEW.search(text) and not _MODEL_NEW.search(answer):
        return _ONLY_INSIDE.format("the reasoning")
    if _PYTHON.search(answer):
        return "The code has no class ModelNew. Add one: a torch.nn.Module whose forward calls your kernel."
    if _NATIVE.search(answer):
        return (
            "The answer is C++ without Python. Put that source in a string in a Python file, build it with "
            "torch.utils.cpp_extension.load_inline, and call it from a class ModelNew."
        )
    return "The answer has no code that defines ModelNew."


def _reasoning_tags(text: str) -> Iterator[re.Match[str]]:
    """Many times faster than a search, which tries every tag at every letter."""
    starts = itertools.chain([0], (start.start() for start in _TAG_START.finditer(text, 1)))
    return filter(None, (_REASONING_TAG.match(text, start) for start in starts))


def _is_quoted(text: str, position: int) -> bool:
    """Whether the tag or fence at a position is only mentioned: in a comment, a string or inline code."""
    before = text[max(0, position - _LOOK_BACK_CHARS) : position].rpartition("\n")[2]
    in_backticks = before.endswith("`") and not before.endswith("```")
    in_quotes = before.count('"') % 2 == 1 and not before.endswith('"""')
    return in_backticks or in_quotes or before.endswith(("('", " '")) or bool(_COMMENT_START.search(before))


def _without_end_of_turn(text: str) -> str:
    stripped = text.rstrip()
    marks = _END_OF_TURN.findall(stripped[-20:])
    return stripped.removesuffix(marks[-1]) if marks else text


def _blank(code: str) -> str:
    """The code with comments turned to spaces and strings to quote marks, each character keeping its position."""

    def blank(match: re.Match[str]) -> str:
        if match["long"] and not match["end"]:
            return match[0]
        return (" " if match[0].startswith("#") else '"') * len(match[0])

    return _STRING_OR_COMMENT.sub(blank, code)


def _ends_in_string(code: str) -> bool:
    if '"""' not in code and "'''" not in code:
        return False
    return any(match["long"] and not match["end"] for match in _STRING_OR_COMMENT.finditer(code))


def _open_brackets(code: str) -> int:
    return sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))


def _prose_starts(code: str) -> Iterator[int]:
    """The positions of unindented lines that cannot start a Python statement."""
    position = depth = 0
    continued = False
    for line in _blank(code).split("\n"):
        if line:
            if depth <= 0 and not continued and not _PYTHON_LINE.match(line):
                yield position
            else:
                depth = max(0, depth + _open_brackets(line))
        continued = line.endswith("\\")
        position += len(line) + 1


def _is_plain_python(text: str) -> bool:
    """Whether the text is a source file, in which any tags and fences are parts of strings and comments."""
    first_line = text.lstrip("\n").partition("\n")[0]  # usually enough, and long reasoning is slow to read
    for part in (text,) if _ends_in_string(first_line) else (first_line, text):
        if next(_prose_starts(part), None) is not None:
            return False
    blanked = _blank(text)
    marked_up = any(pattern.search(blanked) for pattern in (_REASONING_TAG, _FENCE, _END_OF_TURN))
    return not marked_up and _unindent(text) == text


def _blocks(text: str) -> Iterator[_Block]:
    fences = [fence for fence in _FENCE.finditer(text) if not _is_quoted(text, fence.start())]
    starts = [0, *(fence.end() for fence in fences)]
    ends = [*(fence.start() for fence in fences), len(text)]
    first = 0
    while first < len(starts):
        last = first
        if _ends_in_string(text[starts[first] : ends[first]]):
            # A docstring can hold fences. If the string never ends, it was a mistake and the fence was real.
            for later in range(first + 1, min(first + 1 + _MAX_FENCES_IN_STRINGS, len(starts))):
                if not _ends_in_string(text[starts[first] : ends[later]]):
                    last = later
                    break
                if _MODEL_NEW.search(text[starts[later] : ends[later]]):
                    break
        yield _Block(text[starts[first] : ends[last]], opened=first > 0, closed=last < len(fences))
        first = last + 1


def _is_finished(block: _Block) -> bool:
    """False for a sketch or an excerpt of the class, and for a version that the token limit cut short."""
    definition = _MODEL_NEW.search(block.text)
    is_class = definition is not None and "class" in definition[0]
    body = block.text[definition.start() :] if definition and is_class else block.text
    if "return " not in body.partition("def forward")[2]:
        return False
    return block.closed or not (_ends_in_string(block.text) or _open_brackets(_blank(body)) > 0)


def _code(block: _Block) -> str:
    """A block's text, unindented, and without the prose that an unfenced solution has around it."""
    code = _unindent(block.text)
    if block.opened and block.closed:
        return code
    first = _FIRST_STATEMENT.search(code)
    if first and next(_prose_starts(code[: first.start()]), None) is not None:
        code = code[first.start() :]
    definition = _MODEL_NEW.search(code)
    after = definition.end() if definition else len(code)
    return code[: next((start for start in _prose_starts(code) if start > after), None)]


def _unindent(text: str) -> str:
    """Removes the margin of a block in a list. Lines inside its strings may have less, so the first line sets it."""
    first_line = text.lstrip("\n").partition("\n")[0]
    margin = first_line[: len(first_line) - len(first_line.lstrip(" \t"))]
    definition = _MODEL_NEW.search(text)
    if not margin or (definition and not definition[0].startswith(margin)):
        return text
    return "\n".join(line.removeprefix(margin) for line in text.split("\n"))


def _names(pattern: re.Pattern[str], code: str) -> set[str]:
    groups = (group for match in pattern.finditer(code) for group in match.groups() if group)
    return {name for group in groups for name in re.findall(r"\w+", group)} - {"as"}


def _free_names(code: str) -> set[str]:
    blanked = _blank(code)
    return set(_NAME_USED.findall(blanked)) - _names(_BOUND_ANYWHERE, blanked) - _names(_PARAMETERS, blanked)


def _with_missing_parts(blocks: list[_Block], chosen: int) -> str:
    """The chosen block, joined with the others that define what it uses, such as a kernel shown on its own."""
    parts = {chosen: _code(blocks[chosen])}
    if not any(block.opened and block.closed for index, block in enumerate(blocks) if index != chosen):
        return parts[chosen]
    missing = _free_names(parts[chosen])
    defined = _names(_BOUND_AT_TOP, _blank(parts[chosen]))
    for index in (*reversed(range(chosen)), *range(chosen + 1, len(blocks))):
        block = blocks[index]
        is_usage = index > chosen and "ModelNew" in block.text
        if is_usage or not (block.text and block.opened and block.closed):
            continue
        code = _code(block)
        names = _names(_BOUND_AT_TOP, _blank(code))
        if names & missing and next(_prose_starts(code), None) is None:
            parts[index] = code
            defined |= names
            missing -= names
            missing |= _free_names(code) - defined
    return "\n".join(parts[index] for index in sorted(parts))
