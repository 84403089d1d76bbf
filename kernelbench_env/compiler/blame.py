"""Whether an error on the fast path is one that the stock build would report too. In doubt, it is not."""

import re
from collections.abc import Collection

from kernelbench_env.compiler.cpp_text import masked, words
from kernelbench_env.compiler.diagnostics import Diagnostic
from kernelbench_env.compiler.prebuilt import Vocabulary
from kernelbench_env.compiler.split import TORCH_WORD, Halves

_SYNTAX = re.compile(
    r"expected (?:',' or )?'[;)}]'|stray |missing terminating|invalid preprocessing directive|#include expects|#error"
    r"|.*: No such file or directory$"
)
_UNDECLARED = re.compile(r"'(\w+)' (?:was not declared in this scope|does not name a type|has not been declared)")
# nvcc's front end rewrites host code before g++ sees it, and forgives some things. It forgives none of these.
_FATAL_UNDER_NVCC = re.compile(
    r"not declared|not been declared|not a member of|no member named|does not name a type|no matching function"
    r"|(?:cannot|could not) convert|invalid (?:conversion|initialization|operands|types|cast)|no match for|is ambiguous"
    r"|too (?:few|many) arguments|redeclaration|redefinition|conflicting declaration|read-only|shadows a parameter"
    r"|expected unqualified-id before '[-+*/=;,)]+' token"
    r"|request for member|cannot be used as a function|before deduction of 'auto'|unable to find numeric literal"
)
# Conversions that exist only under nvcc: CUDA's own number types, and a kernel where the runtime takes an address.
_CUDA_TYPES = re.compile(r"__half|__nv_|thrust|to 'const void\*'")


def holds_with_full_header(error: Diagnostic, vocabulary: Vocabulary) -> bool:
    """For g++'s first error under light.h: whether nothing in the rest of torch's headers could cure it."""
    undeclared = _UNDECLARED.match(error.text)
    return bool(error.file) and bool(
        _SYNTAX.match(error.text) or (undeclared and undeclared[1] not in vocabulary.words)
    )


def holds_under_nvcc(error: Diagnostic, halves: Halves, nvcc_words: Collection[str]) -> bool:
    """For g++'s first error in the host half: whether it is still one when the file is whole."""
    if not error.file or _CUDA_TYPES.search(error.text):
        return False
    # The names that were looked up: 'x', or the function of 'f(int&)' or of 'ns::f(int&)'.
    names = set(re.findall(r"'(?:\w+::)*(\w+)(?:'|\()", error.text.partition("; did you mean")[0]))
    if re.search(r"declared|name a|member", error.text):
        if names & halves.device_names or any(name in nvcc_words for name in names):
            return False
    elif any(name in nvcc_words or name in halves.device_names for name in _called(error.text)):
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


def _called(message: str) -> set[str]:
    """host.h has all of nvcc's overloads of min and max, and of no other function."""
    return set(re.findall(r"'(?:\w+::)*(\w+)\(", message)) - {"min", "max"}
