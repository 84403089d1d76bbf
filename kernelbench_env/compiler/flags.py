"""Which of a submission's compiler flags the fast path can honour exactly. Any other takes the stock build."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from kernelbench_env.compiler.cpp_text import NotUnderstood

# g++ promises nothing about a header that was precompiled with other code-generation flags, so each set gets its own.
_CODEGEN = re.compile(
    r"-O(?:[0-3s]|fast)?|-m(?:arch|tune)=[\w-]+|-m(?:avx|sse|fma|f16c)[\w.]*|-pthread|-DNDEBUG"
    r"|-f(?:no-)?(?:fast-math|math-errno|trapping-math|finite-math-only|unsafe-math-optimizations|associative-math"
    r"|unroll-loops|tree-vectorize|strict-aliasing|omit-frame-pointer|openmp|openmp-simd)|-ffp-contract=\w+"
)
_MACRO = re.compile(r"-[DU]\w+(?:=[\w.+-]*)?")
_SILENCING = re.compile(r"-w|-Wno-[a-z-]+")  # which can turn an error, such as a narrowing, into nothing
_NO_EFFECT = re.compile(r"-fPIC|-g|-Wall|-Wextra")
_DEVICE = re.compile(
    r"--?(?:use_fast_math|lineinfo|generate-line-info|expt-relaxed-constexpr|(?:expt-)?extended-lambda|restrict"
    r"|extra-device-vectorization)"
)
_DEVICE_WITH_VALUE = re.compile(
    r"--?(?:arch|gpu-architecture|code|gencode|generate-code|Xptxas|ptxas-options|maxrregcount|fmad|ftz|prec-div"
    r"|prec-sqrt|threads)"
)
_LINK = re.compile(r"-l\w+|-L/[\w./-]+|-fopenmp|-pthread|-O[0-3]")


@dataclass(frozen=True)
class HostFlags:
    codegen: tuple[str, ...] = ()
    others: tuple[str, ...] = ()


def host_flags(flags: Sequence[str], stock: Sequence[str]) -> HostFlags:
    codegen, others = [], []
    for flag in _words(flags):
        if _CODEGEN.fullmatch(flag):
            codegen.append(flag)
        elif _MACRO.fullmatch(flag) or _SILENCING.fullmatch(flag):
            others.append(flag)
        elif not (_NO_EFFECT.fullmatch(flag) or (flag.startswith("-std=") and flag in stock)):
            raise NotUnderstood(f"the flag {flag}")
    return HostFlags(() if codegen == ["-O0"] else tuple(codegen), tuple(others))


def cuda_flags(flags: Sequence[str], stock: Sequence[str]) -> tuple[list[str], HostFlags]:
    """nvcc's whole command line, and what nvcc would have passed on to the host compiler."""
    for_host = [flag for flag in stock if flag.startswith("-D__CUDA_NO_")]
    words = iter(_words(flags))
    for flag in words:
        name, has_value, value = flag.partition("=")
        if name in ("-Xcompiler", "--compiler-options"):
            for_host += (value if has_value else next(words, "")).split(",")
        elif _DEVICE_WITH_VALUE.fullmatch(name):
            _ = has_value or next(words, "")
        elif re.fullmatch(r"-O[0-3]|-std=.*", flag) or _MACRO.fullmatch(flag):
            for_host.append(flag)
        elif not _DEVICE.fullmatch(flag):
            raise NotUnderstood(f"the flag {flag}")
    # torch leaves the architecture to a submission that has "arch" anywhere in a flag.
    own_architecture = any("arch" in flag for flag in flags)
    kept = [flag for flag in stock if not (own_architecture and flag.startswith("-gencode"))]
    host = host_flags(for_host, stock)
    if any(flag.startswith("-std=") for flag in for_host):
        kept = [flag for flag in kept if not flag.startswith("-std=")]
    return [*kept, *_words(flags)], host


def link_flags(flags: Sequence[str]) -> list[str]:
    words = _words(flags)
    if not all(map(_LINK.fullmatch, words)):
        raise NotUnderstood("a linker flag")
    return words


def _words(flags: Sequence[str]) -> list[str]:
    """torch joins flags with spaces and hands them to a shell."""
    line = " ".join(flags)
    if not re.fullmatch(r"[\w\s=,.+/-]*", line):
        raise NotUnderstood("a flag that a shell would interpret")
    return shlex.split(line)
