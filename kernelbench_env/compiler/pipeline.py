"""One build from start to finish: the cache, the fast path, then the stock build. Blocks, so it runs in a thread."""

import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from kernelbench_env import confinement
from kernelbench_env.compiler import diagnostics, flags
from kernelbench_env.compiler.cache import BuildCache, Entry, digest_of, made_once
from kernelbench_env.compiler.cpp_text import NotUnderstood
from kernelbench_env.compiler.diagnostics import Diagnostic
from kernelbench_env.compiler.fast import CompileError, FastBuild
from kernelbench_env.compiler.prebuilt import RECIPE, Prebuilt
from kernelbench_env.compiler.request import BuildRequest
from kernelbench_env.compiler.toolchain import Toolchain, driver_command
from kernelbench_env.compiler.torch_driver import STARTED
from kernelbench_env.compiler.workshop import (
    Aborted,
    BuildJob,
    OutOfMemory,
    Workshop,
    functions_among,
    undefined_symbols,
)
from kernelbench_env.errors import HostError

logger = logging.getLogger(__name__)

MAX_LIBRARY_BYTES = 256 << 20
TRIES = 3
MAX_MAP_BYTES = 64 << 20
_TOOLCHAINS_ARCHIVES = re.compile(r"lib(gcc\w*|\w+_nonshared|stdc\+\+\w*|mvec|cudart_static|cudadevrt)\.a")
# A change to how this package builds or blames must not be answered from the cache.
_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


class Pipeline:
    def __init__(self, folder: Path, toolchain: Toolchain, cache_bytes: int, fast: bool) -> None:
        self.toolchain = toolchain
        self.cache = BuildCache(folder / "builds", cache_bytes)
        self.prebuilt = Prebuilt(folder / "prebuilt", toolchain) if fast and toolchain.is_gcc else None
        self._libraries = folder / "libraries"

    def buildable(self, request: BuildRequest) -> BuildRequest:
        """Models write -std=c++17 from habit, and whether that compiles should not depend on torch's version."""
        stock = self.toolchain.cpp.cflags
        cflags, cuda_cflags = (flags.with_usable_standard(own, stock) for own in (request.cflags, request.cuda_cflags))
        ldflags = (*request.ldflags, f"-Wl,-Map={flags.LINK_MAP}") if request.ldflags else ()
        return request.model_copy(update={"cflags": cflags, "cuda_cflags": cuda_cflags, "ldflags": ldflags})

    def key(self, request: BuildRequest) -> str:
        toolchain = self.toolchain.key if request.with_cuda else self.toolchain.host_key
        parts = [request.key, toolchain, _VERSION, RECIPE if self.prebuilt else "stock"]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    def build(self, job: BuildJob, request: BuildRequest) -> Entry:
        """A build that is aborted every time is the submission's failure, since being `unscored` would pay better."""
        for _ in range(TRIES):
            try:
                return self._build_once(job, request)
            except Aborted as aborted:
                failure = Entry(errors=(Diagnostic(text=f"error: {aborted}"),))  # not cached: it may yet be the host's
                if isinstance(aborted, OutOfMemory):
                    break
                job.excuse(job.seconds)
        return failure

    def _build_once(self, job: BuildJob, request: BuildRequest) -> Entry:
        if self.prebuilt is not None:
            self.prebuilt.folder.mkdir(parents=True, exist_ok=True)
            with self.toolchain.workshop(job, self.prebuilt.folder) as shop:
                try:
                    FastBuild(shop, request, self.toolchain, self.prebuilt).run()
                    return self._store(shop, request, (), fast=True)
                except CompileError as failure:
                    return self._store(shop, request, failure.errors, fast=True)
                except NotUnderstood as reason:
                    logger.debug("%s takes the stock build: %s", request.name, reason)
                except (AssertionError, LookupError, RecursionError, ValueError):
                    logger.exception("The fast path broke on %s, which takes the stock build", request.name)
        with self.toolchain.workshop(job) as shop:
            errors = stock_build(shop, request)
            if any("cannot find -l" in error.text for error in errors):
                self._check_linker(job, request)
            return self._store(shop, request, errors, fast=False)

    def _check_linker(self, job: BuildJob, request: BuildRequest) -> None:
        """A submission can print the linker's words, or hide a library with its flags."""
        commands = self.toolchain.cuda if request.with_cuda and self.toolchain.cuda else self.toolchain.cpp
        with self.toolchain.workshop(job) as shop:
            shop.must_run([self.toolchain.cxx, "-x", "c++", os.devnull, *commands.ldflags], "link against torch")

    def build_library(self, job: BuildJob, source: str) -> Path:
        commands = self.toolchain.cpp
        folders = [flag[2:] for flag in commands.ldflags if flag.startswith("-L")]
        command = [self.toolchain.cxx, *commands.cflags, "-O2", "-shared", "library.cpp", "-o", "library.so"]
        command += [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]

        def make(path: Path) -> None:
            with self.toolchain.workshop(job) as shop:
                shop.write("library.cpp", source)
                shop.must_run([*command, "-ltorch_cpu", "-lc10"], "build a library against torch")
                if not shop.copy_out("library.so", path):
                    raise HostError("The linker wrote no library.")

        digest = hashlib.sha256(source.encode()).hexdigest()[:16]
        return made_once(job, self._libraries / f"{self.toolchain.host_key}-{digest}.so", make)

    def _store(self, shop: Workshop, request: BuildRequest, errors: tuple[Diagnostic, ...], fast: bool) -> Entry:
        library = f"{request.module_name}.so"
        with self.cache.scratch() as copy:
            imports = None
            if not errors and shop.copy_out(library, copy, MAX_LIBRARY_BYTES):
                imports = undefined_symbols(shop, library, "--dynamic")
            errors = errors or _static_libraries(shop, request) or _unusable(request, imports)
            if errors:
                self.toolchain.check_present()
                shop.check_folder()
            digest = "" if errors else digest_of(copy.read_bytes())
            entry = Entry(errors=errors, fast=fast, imports=frozenset(imports or ()), digest=digest)
            return self.cache.put(self.key(request), entry, None if errors else copy)


def _static_libraries(shop: Workshop, request: BuildRequest) -> tuple[Diagnostic, ...]:
    """A vendor's code inside the extension could not be told from the submission's own."""
    if not request.ldflags:
        return ()
    try:
        linked = confinement.read_file(shop.folder, flags.LINK_MAP, MAX_MAP_BYTES).decode(errors="replace")
    except OSError:
        return (Diagnostic(text="error: these linker flags hide what was linked"),)
    archives = sorted({Path(path).name for path in re.findall(r"^(\S+\.a)\(", linked, re.MULTILINE)})
    foreign = [name for name in archives if not _TOOLCHAINS_ARCHIVES.fullmatch(name)][: diagnostics.MAX_ERRORS]
    return tuple(
        Diagnostic(text=f"error: {name} may not be linked statically. Use the shared one.") for name in foreign
    )


def _unusable(request: BuildRequest, imports: list[str] | None) -> tuple[Diagnostic, ...]:
    """torch finds these out when it imports the library, and then says only a mangled name."""
    if imports is None:
        return (Diagnostic(text=f"error: the build left no usable library of under {MAX_LIBRARY_BYTES >> 20} MB"),)
    return tuple(
        Diagnostic(
            text=f"error: undefined symbol: {name} is declared in cpp_sources, but no function that is neither "
            "static nor inline has that name and exactly those parameter types"
        )
        for name in functions_among(imports, [name for name, _ in request.functions or ()])
    )


def stock_build(shop: Workshop, request: BuildRequest) -> tuple[Diagnostic, ...]:
    """torch's own `load_inline` or `load`, confined. It decides whatever the fast path cannot.

    Leaves the library in the workshop, under the module's name, or returns the errors.
    """
    arguments: dict[str, Any] = {
        "name": request.module_name,
        "extra_cflags": request.cflags,
        "extra_cuda_cflags": request.cuda_cflags,
        "extra_ldflags": request.ldflags,
        "extra_include_paths": request.include_paths,
        "with_cuda": request.with_cuda,
    }
    if request.sources:
        for name, text in request.files().items():
            shop.write(f"sources/{name}", text)
        arguments["sources"] = [f"sources/{name}" for name, _ in request.sources]
    else:
        arguments |= {
            "cpp_sources": request.cpp_source,
            "cuda_sources": request.cuda_source,
            "functions": None if request.functions is None else dict(request.functions),
            "with_pytorch_error_handling": request.error_handling,
            "no_implicit_headers": not request.implicit_headers,
        }
    shop.write(
        "call.json", json.dumps({"function": "load" if request.sources else "load_inline", "arguments": arguments})
    )
    result = shop.run(driver_command(shop, "build"))
    if result.ok:
        return ()
    before, started, output = result.output.partition(STARTED)
    if not started:
        raise HostError(f"This host cannot start torch's extension builder:\n{before[-1000:]}")
    errors = diagnostics.parse(output, request.files())
    if not diagnostics.names_an_error(output):  # as when ninja, or a shell under it, is killed
        raise Aborted(f"The build ended without an error message: {errors[0].text}")
    return errors
