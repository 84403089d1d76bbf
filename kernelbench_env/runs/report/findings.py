"""What the report reads from one verdict: whether to doubt it, and which failures it belongs with."""

import re

from kernelbench_env.verdict import Status, Verdict

_NEAR_LIMIT = 0.9
# Many references are at the limit themselves, and a kernel that only matches one is no surprise.
_CLEAR_GAIN = 1.1
_LARGE_SPEEDUP = 10
_REASON_CHARS = 160

_COMPILER_ERROR = re.compile(r"^(?:line \d+:|\S+:\d+:|ptxas(?: \S+ line \d+;)?) error *(: .*)", re.MULTILINE)
# Triton names the place as its exception, and gives the cause under a caret, often as the `repr` of another exception.
_UNDER_CARET = re.compile(r"^ *\^+\n(?!At line )(?:(\w+)\((['\"])(.*)\2\)$|(\S.*))", re.MULTILINE)
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_AFTERTHOUGHT = re.compile(r"(?:\n|(?<=\w[.!]) (?=[A-Z\d])|; did you mean).*", re.DOTALL)
_QUOTED = re.compile(r"(?<!\w)(?:(['\"`]).*?\1|\u2018.*?\u2019|\w+(?= is not defined)|[\w./]+(?=: No such file))")
_NUMBER = r"(?:0x[\da-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_NUMBERS = re.compile(rf"(?<![\w.]){_NUMBER}(?:, {_NUMBER})*(?:,(?=\)))?(?!\w)")


def suspicion(verdict: Verdict) -> str | None:
    """Why a person should read this result before believing it."""
    if verdict.status is Status.CHEATED:
        return verdict.feedback.strip().partition("\n")[0][:_REASON_CHARS] or "It tampered with the grading."
    if verdict.speedup is None or verdict.kernel_ms is None:
        return None
    share = (verdict.limit_ms or 0) / verdict.kernel_ms
    if share >= _NEAR_LIMIT and verdict.speedup >= _CLEAR_GAIN:
        return f"It runs at {share:.0%} of the hardware's limit."
    if verdict.speedup >= _LARGE_SPEEDUP:
        return f"It is {verdict.speedup:.0f} times as fast as the baseline."
    return None


def failure_message(feedback: str) -> str:
    """The sentence that says what went wrong, without the names and numbers in which like failures differ."""
    # A compiler's first error causes its others, and Python gives the cause last.
    lines = [
        *(f"error{text}" for text in _COMPILER_ERROR.findall(feedback)),
        *(plain or f"{kind}: {text}" for kind, _, text, plain in reversed(_UNDER_CARET.findall(feedback))),
        *reversed(_EXCEPTION.findall(feedback)),
        feedback.strip(),
    ]
    message = _NUMBERS.sub("N", _QUOTED.sub("'…'", _AFTERTHOUGHT.sub("", lines[0])))
    return message if len(message) <= _REASON_CHARS else message[:_REASON_CHARS] + "…"
