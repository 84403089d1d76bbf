"""Whether an error on the fast path is one that the stock build would report too. In doubt, it is not."""

import re
from collections.abc import Collection

from kernelbench_env.build.diagnostics import Diagnostic
from kernelbench_env.build.prebuilt import Vocabulary
from kernelbench_env.build.split import TORCH_WORD, Halves
from kernelbench_env.build.text import masked, words

_SYNTAX = re.compile(
    r"expected (?:',' or )?'[;)}]'|stray |missing terminating|invalid preprocessing directive|#include expects"
    r"|.*: No such file or directory$"
)
_UNDECLARED = re.compile(r"'(\w+)' (?:was not declared in this scope|does not name a type|has not been declared)")
# nvcc's front end rewrites host code before g++ sees it, and forgives some things. It forgives none of these.
_FATAL_UNDER_NVCC = re.compile(
    r"not declared|not been declared|not a member of|no member named|does not name a type|no matching function"
    r"|(?:cannot|could not) convert|invalid (?:conversion|initialization|operands|types|cast)|no match for|is ambiguous"
    r"|too (?:few|many) arguments|redeclaration|redefinition|conflicting declaration|read-only|shadows a parameter"
    r"|request for member|cannot be used as a function|before deduction of 'auto'|unable to find numeric literal"
)


def holds_with_full_header(error: Diagnostic, vocabulary: Vocabulary) -> bool:
    """For g++'s first error under light.h: whether nothing in the rest of torch's headers could cure it."""
    undeclared = _UNDECLARED.match(error.text)
    return bool(error.file) and bool(
        _SYNTAX.match(error.text) or (undeclared and undeclared[1] not in vocabulary.words)
    )


def holds_under_nvcc(error: Diagnostic, halves: Halves, builtins: Collection[str]) -> bool:
    """For g++'s first error in the host half: whether it is still one when the file is whole."""
    if not error.file or re.search(r"__half|__nv_|\b__(?!cudaPush)\w+'|\bcuda[A-Z]\w+\(", error.text):
        return False
    subject = re.search(r"'(\w+)", error.text)
    if subject and subject[1] not in ("min", "max") and subject[1] in builtins:
        return False
    if re.search(r"declared|name a type|member", error.text) and words(error.text) & halves.device_names - {"a", "in"}:
        return False
    if _SYNTAX.match(error.text):
        return "template" not in words(masked(halves.host))
    return bool(_FATAL_UNDER_NVCC.search(error.text))


def holds_with_host_half(error: Diagnostic, halves: Halves, device: str) -> bool:
    """For nvcc's first error in `device`: whether neither torch's headers nor the host code could cure it."""
    if error.text.startswith("ptxas"):
        return True
    code = masked(device)
    if not error.file or error.line > halves.device.count("\n") + 1:
        return False
    if error.text.endswith("No such file or directory"):
        return True
    if TORCH_WORD.search(re.sub(r"(?m)^[ \t]*#(?:\\\n|.)*", "", code)) or re.search(r"\busing\s+namespace\b", code):
        return False
    quoted = words(" ".join(re.findall(r'"([^"]*)"', error.text)))
    missing = re.search(r"undefined|has no member|not a template|must be a class or namespace", error.text)
    if "must be a class or namespace" in error.text or "incomplete type" in error.text:
        return False
    return not (missing and any(_may_come_from_elsewhere(name, halves) for name in quoted))


def _may_come_from_elsewhere(name: str, halves: Halves) -> bool:
    return name in halves.host_names or bool(re.match(r"(?:std|torch|at|c10)$|(?:TORCH|AT|C10|CUDA)_|\w+_t$", name))
