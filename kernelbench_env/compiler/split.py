"""Splits a .cu file in two: kernels for nvcc, which then needs none of torch's headers, and host code for g++.

Both halves keep the original's line numbers. The host half declares each kernel as a plain function and launches it
as nvcc's own output does, by pushing the launch configuration and calling it. Whatever could mean something else
once the halves are apart raises NotUnderstood.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path

from kernelbench_env.compiler.cpp_text import (
    DIRECTIVE,
    WORD,
    Edit,
    NotUnderstood,
    blank,
    closing,
    edited,
    includes,
    masked,
    words,
)
from kernelbench_env.compiler.outline import ATTRIBUTE, Item, Unbalanced, check_balance, outline

TORCH_WORD = re.compile(r"\b(?:(?:torch|at|c10|py|pybind11)\s*::|namespace\s+(?:torch|at|c10)\b|(?:TORCH|AT|C10)_\w)")
_DEVICE_QUALIFIERS = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
_DEVICE_LIBRARIES = {"nvcuda", "cooperative_groups", "cub", "thrust"}
_SHARED_KEYWORDS = {"const", "constexpr", "typedef", "using", "namespace", "struct", "class", "enum", "union"}
TORCH_HEADER = re.compile(r"(?:torch|ATen|c10|pybind11)/|Python\.h")
_DEVICE_HEADER = re.compile(r"mma\.h|cooperative_groups|cuda_pipeline|curand_kernel\.h|cub/|cuda/|device_\w+\.h")
_HOST_HEADER = re.compile(r"(?:vector|iostream|string|stdexcept|sstream|map|unordered_map|memory|chrono|cudnn\.h)$")
_LAUNCH = re.compile(r"(?:<(?:[^<>;(){}]|\([^;(){}]*\))*+>[\s\\]*)?<<<")
_NVCC_ONLY = re.compile(r"\b(?:__CUDACC\w*|__NVCC__|__COUNTER__)\b")


class Side(Flag):
    HOST = auto()
    DEVICE = auto()
    BOTH = HOST | DEVICE


@dataclass(frozen=True)
class Halves:
    host: str
    device: str
    kernels: frozenset[str]
    has_templates: bool
    host_names: frozenset[str]  # what only the host half declares
    device_names: frozenset[str]


def split(text: str) -> Halves:
    check_balance(_without_directives(masked(text)))
    text = _with_qualifiers_spelled_out(text)
    full = masked(text)
    code = _without_directives(full)
    _check_directives(full)
    items = list(outline(code))
    sides = _sides(items)
    kernels = [item for item in items if "__global__" in item.words]
    names = frozenset(item.function or "" for item in kernels)
    _check_calls(sides)

    host_edits: list[Edit] = []
    device_edits: list[Edit] = []
    for item, side in sides.items():
        if "__global__" in item.words:
            host_edits += _declaration(item, text, full)
            device_edits += _blanked(item, r"\b(?:static|inline|__inline__|__forceinline__)\b")
        elif side is Side.HOST:
            device_edits.append(_removal(item.start, item.end, text, full))
        elif side is Side.DEVICE:
            host_edits.append(_removal(item.start, item.end, text, full))
        elif item.function and "__host__" in item.words:
            # Both objects define it, which the linker allows only of an inline function.
            if not words(item.head) & {"inline", "__inline__", "__forceinline__", "constexpr"}:
                device_edits += _blanked(item, r"\b__host__\b", "inline __host__")
        elif "__device__" in item.words:
            host_edits += _device_methods(item, text, full)
    # A kernel in an unnamed namespace would be invisible to the other half.
    named = [(m.start(), m.end(), "inline namespace kbe_unnamed") for m in re.finditer(r"\bnamespace(?=\s*\{)", code)]
    host = _without_includes(edited(text, host_edits + named), _DEVICE_HEADER)
    device = _without_includes(edited(text, device_edits + named), TORCH_HEADER)
    if "std" not in words(masked(device)):
        device = _without_includes(device, _HOST_HEADER)

    def only(side: Side) -> frozenset[str]:
        return frozenset().union(*(words(item.signature) for item in items if sides[item] is side))

    return Halves(
        host=_with_plain_launches(host, names, frozenset(item.function or "" for item in items) - names),
        device=device,
        kernels=names,
        has_templates=any("template" in words(item.head) for item in kernels),
        host_names=only(Side.HOST),
        device_names=only(Side.DEVICE),
    )


def _without_directives(code: str) -> str:
    return DIRECTIVE.sub(lambda match: blank(match[0]), code)


def _with_qualifiers_spelled_out(text: str) -> str:
    """Expands macros such as `#define DEV __device__ __forceinline__`, which hide the side that a function is on."""
    code = masked(text)
    macros, depth = {}, 0
    for directive in DIRECTIVE.finditer(code):
        depth += directive["word"].startswith("if") - (directive["word"] == "endif")
        macro = re.fullmatch(r"\s*#\s*define\s+(\w+)\s++([\w\s]+)", directive[0])
        if macro and not depth and words(macro[2]) & _DEVICE_QUALIFIERS:
            macros[macro[1]] = directive.start(), directive.end(), macro[2].strip()
    asked_about = words(" ".join(m[0] for m in DIRECTIVE.finditer(code) if m["word"] != "define"))
    definitions = Counter(re.findall(r"#\s*define\s+(\w+)", code))
    macros = {name: macro for name, macro in macros.items() if name not in asked_about and definitions[name] == 1}
    edits = [(start, end, "") for start, end, _ in macros.values()]
    for use in WORD.finditer(code):
        if use[0] in macros and use.start() > macros[use[0]][1]:
            edits.append((use.start(), use.end(), macros[use[0]][2]))
    return edited(text, edits)


def _check_directives(full: str) -> None:
    if _NVCC_ONLY.search(full):
        raise NotUnderstood("the code asks which compiler it has")
    for directive in DIRECTIVE.finditer(full):
        if directive["word"] == "define" and words(directive[0]) & {"__global__", "__device__", "__constant__"}:
            raise NotUnderstood("a macro declares device code")
        if directive["word"] == "line":
            raise NotUnderstood("#line")


def _sides(items: list[Item]) -> dict[Item, Side]:
    sides = {item: _side(item) for item in items}
    # A type with device methods stays out of the host half unless that half names it.
    seen_by_host = set().union(
        *(words(item.head) if "__global__" in item.words else item.words for item in items if _is_host_code(item))
    )
    for item in items:
        if sides[item] is Side.BOTH and not item.function and "__device__" in item.words:
            name = re.search(r"\b(?:struct|class|union)\s+(\w+)", item.signature)
            if name and name[1] not in seen_by_host:
                sides[item] = Side.DEVICE
    return sides


def _is_host_code(item: Item) -> bool:
    return "__device__" not in item.words or "__host__" in item.words


def _side(item: Item) -> Side:
    qualifiers = words(item.signature)
    if "__global__" in item.words:
        if "__global__" not in qualifiers or not item.function or item.code.count("__global__") > 1:
            raise NotUnderstood("a kernel in an unusual place")
        return Side.BOTH
    if qualifiers & _DEVICE_QUALIFIERS:
        return Side.BOTH if "__host__" in qualifiers else Side.DEVICE
    if item.function and "constexpr" not in qualifiers:
        if item.words & (_DEVICE_QUALIFIERS | _DEVICE_LIBRARIES):
            raise NotUnderstood("device code inside a host function")
        return Side.HOST
    if item.words & _DEVICE_LIBRARIES:
        return Side.DEVICE
    if "__device__" in item.words:
        return Side.BOTH
    shared = qualifiers & _SHARED_KEYWORDS and not TORCH_WORD.search(item.code) and "<<<" not in item.code
    return Side.BOTH if shared else Side.HOST


def _check_calls(sides: dict[Item, Side]) -> None:
    """nvcc rejects a call across the divide. Apart, the call might find another function of that name instead."""

    def functions(side: Side) -> set[str | None]:
        return {item.function for item in sides if sides[item] is side}

    # One that takes tensors cannot be what a kernel means.
    host = {item.function for item in sides if sides[item] is Side.HOST and not TORCH_WORD.search(item.head)}
    device = functions(Side.DEVICE) - functions(Side.HOST) - functions(Side.BOTH)
    for item, side in sides.items():
        called = set(re.findall(r"(?<![\w.:>])(\w+)\s*(?:<[\w\s,:]*>\s*)?\(", item.code))
        if called & (device if side is Side.HOST else host):
            raise NotUnderstood("a call between host and device functions")


def _removal(start: int, end: int, text: str, full: str, replacement: str = "") -> Edit:
    """Directives stay, since a macro outlives the function that it is defined in."""
    kept = [(m.start() - start, m.end() - start) for m in DIRECTIVE.finditer(full, start, end) if m["word"] != "pragma"]
    original = text[start:end]
    if any(original.count("/*", a, b) != original.count("*/", a, b) for a, b in kept):
        raise NotUnderstood("a comment that runs out of a directive")
    return start, end, replacement + edited(blank(original), [(a, b, original[a:b]) for a, b in kept])


def _blanked(item: Item, pattern: str, replacement: str = " ") -> list[Edit]:
    return [(item.start + m.start(), item.start + m.end(), replacement) for m in re.finditer(pattern, item.head)]


def _declaration(kernel: Item, text: str, full: str) -> list[Edit]:
    if re.match(r"\s*template\b(?!\s*<)", kernel.head):  # an explicit instantiation
        return [_removal(kernel.start, kernel.end, text, full)]
    edits = _blanked(kernel, r"\b(?:__global__|static|inline|__inline__|__forceinline__|__grid_constant__)\b")
    head, done = kernel.head, 0
    while attribute := ATTRIBUTE.search(head, done):
        done = closing(head, attribute.end())
        edits.append((kernel.start + attribute.start(), kernel.start + done, " "))
    if kernel.body is not None:
        edits.append(_removal(kernel.start + kernel.body, kernel.end, text, full, ";"))
    return edits


def _device_methods(item: Item, text: str, full: str) -> Iterator[Edit]:
    """Removes them from a type that both halves use, where that cannot change how the type is laid out or passed."""
    if item.body is None or "virtual" in item.words:
        raise NotUnderstood("device code in an unusual place")
    members = item.code[item.body + 1 : closing(item.code, item.body) - 1]
    members = re.sub(r"\b(?:public|private|protected)\s*:", lambda label: blank(label[0]), members)
    for member in outline(members, item.start + item.body + 1):
        if "__device__" in member.words and "__host__" not in member.words:
            if not member.function or member.function in words(item.signature):
                raise NotUnderstood("a device constructor in a type that the host uses")
            yield _removal(member.start, member.end, text, full)


def _without_includes(text: str, headers: re.Pattern[str]) -> str:
    return edited(text, [(m.start(), m.end(), "") for m in includes(text) if headers.match(m["header"])])


def _with_plain_launches(host: str, kernels: frozenset[str], functions: frozenset[str]) -> str:
    """Whatever is launched and is not one of the other `functions` is a kernel, a pointer or a macro's parameter."""
    code = masked(host)
    edits: list[Edit] = []
    done = 0
    for name in re.finditer(r"(?<![\w:])(?:::)?(?:\w+::)*+(\w+)[\s\\]*", code):
        if name[1] not in kernels and (name[1] in functions or not _is_launched(name, code)):
            continue
        if name.start() < done:
            raise NotUnderstood("a kernel is named inside a launch")
        after = name.end()
        if code.startswith("<", after) and not code.startswith("<<<", after):
            after = closing(code, after)
        rest = re.compile(r"[\s\\]*(?:<<<(?P<configuration>[^;]*?)>>>(?=[\s\\]*\()|(?P<call>\())?").match(code, after)
        assert rest is not None
        done = rest.end()
        if rest["configuration"] is not None:
            configuration = host[rest.start("configuration") : rest.end("configuration")]
            callee = host[name.start() : rest.start("configuration") - len("<<<")]
            edits.append(
                (name.start(), rest.end(), f"__cudaPushCallConfiguration({configuration}) ? (void)0 : {callee}")
            )
        elif code.startswith("<<<", done):
            raise NotUnderstood("an unfinished launch")
        elif rest["call"] and not re.search(r"\bvoid\s*$", code[max(name.start() - 400, 0) : name.start()]):
            raise NotUnderstood("a kernel is called without a launch configuration")
    if len(edits) != len(re.findall(r"<\s*<\s*<", code)):
        raise NotUnderstood("a launch of something that is not a known kernel")
    return edited(host, edits)


def _is_launched(name: re.Match[str], code: str) -> bool:
    """And is the whole of what is launched, unlike the `k` of `table.k` or of `prefix##k`."""
    before = code[max(name.start() - 400, 0) : name.start()]
    return bool(_LAUNCH.match(code, name.end())) and not before.rstrip(" \t\n\\").endswith((".", ">", "*", "#", "::"))


def _main(source: Path, result: Path) -> None:
    try:
        answer = vars(split(source.read_bytes().decode()))
    except NotUnderstood as doubt:
        answer = {"doubt": str(doubt)}
    except Unbalanced as error:
        answer = {"unbalanced": str(error), "position": error.position}
    result.write_text(json.dumps(answer, default=list))


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
