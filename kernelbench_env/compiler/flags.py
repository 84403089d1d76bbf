"""Reading a submission's compiler flags. One that the fast path cannot honour exactly raises NotUnderstood."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from kernelbench_env.compiler.cpp_text import NotUnderstood
from kernelbench_env.compiler.request import BuildRequest

# g++ promises nothing about a header that was precompiled with other code-generation flags, so each set gets its own.
_CODEGEN = re.compile(
    r"-O(?:[0-3s]|fast)?|-m(?:arch|tune)=[\w-]+|-m(?:avx|sse|fma|f16c)[\w.]*|-pthread|-DNDEBUG"
    r"|-f(?:no-)?(?:fast-math|math-errno|trapping-math|finite-math-only|unsafe-math-optimizations|associative-math"
    r"|unroll-loops|tree-vectorize|strict-aliasing|omit-frame-pointer|openmp|openmp-simd)|-ffp-contract=\w+"
    r"|-std=(?:c|gnu)\+\+2\d"
)
_MACRO = re.compile(r"-[DU]\w+(?:=[\w.+-]*)?")
_SILENCING = re.compile(r"-w|-Wno-[a-z-]+")  # which can turn an error, such as a narrowing, into nothing
_INCLUDE = re.compile(r"-I/[\w./+-]*")
_LIBRARY = r"-l\w+|-L/[\w./+-]+"
_NO_EFFECT = re.compile(rf"-fPIC|-g|-Wall|-Wextra|{_LIBRARY}")
_DEVICE = re.compile(
    r"--?(?:use_fast_math|lineinfo|generate-line-info|expt-relaxed-constexpr|(?:expt-)?extended-lambda|restrict"
    r"|extra-device-vectorization|res-usage|resource-usage|Wno-deprecated-gpu-targets|allow-unsupported-compiler)"
)
_DEVICE_WITH_VALUE = re.compile(
    r"--?(?:arch|gpu-architecture|code|gencode|generate-code|Xptxas|ptxas-options|maxrregcount|fmad|ftz|prec-div"
    r"|prec-sqrt|threads|t|split-compile|diag-suppress)"
)
LINK_MAP = "link.map"
_LINK = re.compile(rf"{_LIBRARY}|-Wl,-Map={LINK_MAP}|-Wl,-rpath[,=]/[\w./+-]+|-fopenmp|-pthread|-O[0-3]")
_STANDARD = re.compile(r"(-std[=\s](?:c|gnu)\+\+)([0-8]\d)\b")


@dataclass(frozen=True)
class HostFlags:
    codegen: tuple[str, ...] = ()
    others: tuple[str, ...] = ()


def with_usable_standard(flags: Sequence[str], stock: Sequence[str]) -> tuple[str, ...]:
    """torch's headers compile under no C++ standard older than its own, so such a one is raised to that."""
    oldest = max((year for _, year in _STANDARD.findall(" ".join(stock))), default="")
    return tuple(
        _STANDARD.sub(lambda match: match[1] + max(match[2], oldest), "\n".join(flags)).split("\n")[: len(flags)]
    )


def handicap(request: BuildRequest) -> str:
    """A sentence for the model, if its flags leave its kernels unoptimised."""
    if request.with_cuda:
        debugs = re.search(r"(?<!\S)(-G|--device-debug)(?!\S)", " ".join(request.cuda_cflags))
        return "It was built with `-G`, which switches off the optimisation of kernels." if debugs else ""
    levels = re.findall(r"(?<!\S)-O(\S*)", " ".join(request.cflags))
    optimises = levels[-1:] not in ([], ["0"]) or re.search(r"GCC\s+optimize", "".join(request.files().values()))
    return "" if optimises else 'It was built without optimisation: pass `extra_cflags=["-O3"]`.'


def include_flags(folders: Sequence[str]) -> tuple[str, ...]:
    flags = tuple(f"-I{folder}" for folder in folders)
    if not all(map(_INCLUDE.fullmatch, flags)):
        raise NotUnderstood("an include path that is relative, or that a shell would interpret")
    return flags


def host_flags(flags: Sequence[str], stock: Sequence[str]) -> HostFlags:
    codegen, others = [], []
    for flag in _words(flags):
        if flag.startswith("-std=") and flag in stock:
            continue
        if _CODEGEN.fullmatch(flag):
            codegen.append(flag)
        elif _MACRO.fullmatch(flag) or _SILENCING.fullmatch(flag) or _INCLUDE.fullmatch(flag):
            others.append(flag)
        elif not _NO_EFFECT.fullmatch(flag):
            raise NotUnderstood(f"the flag {flag}")
    return HostFlags(() if codegen == ["-O0"] else tuple(codegen), tuple(others))


def nvcc_flags(flags: Sequence[str], stock: Sequence[str]) -> tuple[str, ...]:
    """torch's flags and the submission's, put together as torch does it."""
    # torch leaves the architecture to a submission that has "arch" anywhere in a flag.
    if any("arch" in flag for flag in flags):
        stock = [flag for flag in stock if not flag.startswith("-gencode")]
    if any(flag.startswith("-std=") for flag in flags):
        stock = [flag for flag in stock if not flag.startswith("-std=")]
    return (*stock, *_words(flags))


def passed_to_host(flags: Sequence[str], stock: Sequence[str]) -> HostFlags:
    """What nvcc would have passed on to the host compiler, other than include paths."""
    for_host = [flag for flag in stock if flag.startswith("-D__CUDA_NO_")]
    words = iter(_words(flags))
    for flag in words:
        name, has_value, value = flag.partition("=")
        if name in ("-Xcompiler", "--compiler-options"):
            for_host += (value if has_value else next(words, "")).split(",")
        elif _DEVICE_WITH_VALUE.fullmatch(name):
            _ = has_value or next(words, "")
        elif name in ("-std", "--std"):
            for_host.append(f"-std={value if has_value else next(words, '')}")
        elif re.fullmatch(rf"-O[0-3]|-w|-g|{_MACRO.pattern}", flag):
            for_host.append(flag)
        elif not (_DEVICE.fullmatch(flag) or _INCLUDE.fullmatch(flag) or re.fullmatch(_LIBRARY, flag)):
            raise NotUnderstood(f"the flag {flag}")
    return host_flags(for_host, stock)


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
