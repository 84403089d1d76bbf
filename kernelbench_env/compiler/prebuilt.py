"""What the fast path makes once per toolchain: precompiled headers, the binding's object file, and word lists."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kernelbench_env.compiler.cache import IN_USE_SECONDS, made_once, remove_unused
from kernelbench_env.compiler.cpp_text import NotUnderstood, defined_macros, words
from kernelbench_env.compiler.toolchain import Toolchain
from kernelbench_env.compiler.workshop import Aborted, BuildJob, Workshop
from kernelbench_env.errors import HostError

logger = logging.getLogger(__name__)

Weight = Literal["light", "full"]

NATIVE = {path.name: path.read_text() for path in sorted(Path(__file__).with_name("native").iterdir())}
SOURCES = {**NATIVE, "full.h": "#include <torch/extension.h>\n"}
# The headers that light.h reaches but does not need. Each leads to IValue or the dispatcher.
_STAND_INS = {
    **dict.fromkeys(
        ["ATen/ATen.h", "ATen/Context.h", "ATen/DeviceGuard.h", "ATen/TensorUtils.h", "torch/library.h"], ""
    ),
    "torch/csrc/autograd/variable.h": NATIVE["variable.h"],
}
MAX_FLAG_SETS = 6  # precompiled headers for unusual flags; each is hundreds of megabytes
_UNUSED_SECONDS = 14 * 24 * 3600  # another toolchain's headers take about 1.3 GB


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


RECIPE = _digest(SOURCES, _STAND_INS)
_HEADER_RECIPES = {"full": SOURCES["full.h"], "light": _digest(NATIVE["light.h"], NATIVE["binding.h"], _STAND_INS)}


class Vocabulary(BaseModel):
    """What leaving out torch's headers hides."""

    words: frozenset[str]  # every identifier in <torch/extension.h>
    beyond_light: frozenset[str]  # its macros that light.h lacks
    beyond_device: frozenset[str]  # and that device.h lacks


class Prebuilt:
    """Each method returns at once if its file exists, and otherwise makes it, outside the job's deadline."""

    def __init__(self, folder: Path, toolchain: Toolchain) -> None:
        self.folder = folder.resolve() / toolchain.host_key
        self._toolchain = toolchain
        self._compile = [toolchain.cxx, *toolchain.cpp.cflags]
        self._vocabulary: Vocabulary | None = None
        self._nvcc_words: frozenset[str] | None = None

    def steps(self, cuda: bool) -> list[Callable[[BuildJob], object]]:
        """What nearly every run needs, longest first. They may run in parallel."""
        return [
            lambda job: self.header(job, "full", ()),
            self.binding,
            lambda job: self.header(job, "light", ()),
            lambda job: self.header(job, "light", ("-O3",)),
            self.nvcc_words if cuda else self.vocabulary,
            self.link_stubs,
            lambda job: remove_unused(self.folder.parent, _UNUSED_SECONDS, spare=1),
        ]

    def header(self, job: BuildJob, weight: Weight, codegen: tuple[str, ...]) -> Path:
        """The path to give to -include. g++ finds the precompiled form beside it."""
        usual = codegen == () or (weight, codegen) == ("light", ("-O3",))
        folder = self.folder / ("usual" if usual else "unusual") / _digest(_HEADER_RECIPES[weight], codegen)

        def make(shop: Workshop) -> None:
            if usual and weight == "full":
                logger.info("Precompiling torch's headers into %s. This takes a minute or two, once.", self.folder)
            command = [*self._compile, *codegen, "-x", "c++-header", f"{weight}.h", "-o", "output"]
            trial = [*self._compile, *codegen, "-include", "trial.h", "-fsyntax-only", "-x", "c++", os.devnull]
            # Another version of torch may need what the stand-ins leave out. It is then only slower.
            if weight == "light" and shop.run([*command, "-Istand-ins"]).ok:
                (shop.folder / "trial.h.gch").symlink_to("output")
                if shop.run(trial).ok:
                    return
            if usual:
                shop.must_run(command, "compile torch's headers")
            elif not shop.run(command).ok:
                raise NotUnderstood("flags that torch's headers do not compile with")

        if not usual and not folder.exists():
            remove_unused(folder.parent, IN_USE_SECONDS, spare=MAX_FLAG_SETS - 1)
            if len(list(folder.parent.glob("*"))) >= 2 * MAX_FLAG_SETS:
                raise NotUnderstood("too many sets of flags in use")
        self._made(job, folder / f"{weight}.h.gch", make)
        # g++ falls back to the text when one of the submission's -D flags would have changed the header.
        for name in (f"{weight}.h", "binding.h"):
            made_once(job, folder / name, lambda path, name=name: path.write_text(SOURCES[name]))  # type: ignore[misc]
        os.utime(folder)
        return folder / f"{weight}.h"

    def binding(self, job: BuildJob) -> Path:
        command = [*self._compile, "-O1", "-fvisibility=hidden", "-c", "binding.cpp", "-o", "output"]
        path = self.folder / f"binding-{_digest(NATIVE['binding.cpp'], NATIVE['binding.h'])}.o"
        return self._made(job, path, lambda shop: shop.must_run(command, "compile pybind11"))

    def link_stubs(self, job: BuildJob) -> Path:
        """A folder of empty libraries, named like torch's and like the CUDA driver.

        torch's symbol tables take the linker a second to read, and the driver is seldom where the linker looks.
        """
        for name in ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python", "cuda"):
            soname = "libcuda.so.1" if name == "cuda" else f"lib{name}.so"
            command = [self._toolchain.cxx, "-shared", "-nostdlib", f"-Wl,-soname,{soname}", "-o", "output"]
            self._made(
                job,
                self.folder / "stubs" / f"lib{name}.so",
                lambda shop, command=command: shop.must_run([*command, "-x", "c++", os.devnull], "link a library"),  # type: ignore[misc]
            )
        return self.folder / "stubs"

    def vocabulary(self, job: BuildJob) -> Vocabulary:
        def make(shop: Workshop) -> None:
            def preprocessed(header: str, *flags: str) -> str:
                shop.must_run(
                    [*self._compile, *flags, "-E", "-P", "-dD", "-x", "c++", header, "-o", "text"], "read torch"
                )
                return (shop.folder / "text").read_text(errors="replace")

            full = preprocessed("full.h")
            macros = defined_macros(full)
            vocabulary = Vocabulary(
                words=frozenset(words(full)),
                beyond_light=frozenset(macros - defined_macros(preprocessed("light.h", "-Istand-ins"))),
                beyond_device=frozenset(macros - defined_macros(preprocessed("device.h"))),
            )
            shop.write("output", vocabulary.model_dump_json())

        if self._vocabulary is None:
            path = self._made(job, self.folder / f"words-{_digest(_HEADER_RECIPES, NATIVE['device.h'])}.json", make)
            self._vocabulary = Vocabulary.model_validate_json(path.read_bytes())
        return self._vocabulary

    def nvcc_words(self, job: BuildJob) -> frozenset[str]:
        """The names that CUDA's and torch's headers declare to nvcc and not to g++."""
        toolchain = self._toolchain
        assert toolchain.cuda is not None
        nvcc, gxx = [toolchain.nvcc, *toolchain.cuda.cuda_cflags], [toolchain.cxx, *toolchain.cuda.cflags]

        def make(shop: Workshop) -> None:
            def seen(*command: str) -> str:
                shop.must_run([*command, "-E", "-o", "text"], "read CUDA's headers")
                return (shop.folder / "text").read_text(errors="replace")

            only = words(seen(*nvcc, "-Xcompiler", "-dD", "-x", "cu", "full.h")) - self.vocabulary(shop.job).words
            only -= words(
                seen(*gxx, "-dD", "-x", "c++", "-include", "cuda.h", "-include", "cuda_runtime.h", os.devnull)
            )
            # Some, such as rsqrt, are also the names of torch's operators.
            builtins = re.findall(r"\b(\w+)\(", seen(*nvcc, "-x", "cu", os.devnull))
            shop.write("output", " ".join(only.union(builtins)))

        if self._nvcc_words is None:
            path = self._made(job, self.folder / f"nvcc-words-{toolchain.key}.txt", make)
            self._nvcc_words = frozenset(path.read_text().split())
        return self._nvcc_words

    def _made(self, job: BuildJob, path: Path, make: Callable[[Workshop], object]) -> Path:
        with job.aside() as errand:

            def fill(partial: Path) -> None:
                with self._workshop(errand) as shop:
                    make(shop)
                    if not shop.copy_out("output", partial):
                        raise HostError(f"The compiler did not write {path.name}.")

            try:
                made_once(errand, path, fill)
            except Aborted as error:  # no submission's code is in it
                raise HostError(f"This host could not make {path.name}. {error}") from None
        os.utime(self.folder)
        return path

    @contextlib.contextmanager
    def _workshop(self, job: BuildJob) -> Iterator[Workshop]:
        with self._toolchain.workshop(job) as shop:
            for name, text in SOURCES.items():
                shop.write(name, text)
            for name, text in _STAND_INS.items():
                shop.write(f"stand-ins/{name}", text)
            yield shop
