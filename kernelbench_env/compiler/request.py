"""What a submission asks to have built, and how it loads the result. Imports torch only to load."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_REQUEST_CHARS = 1 << 20
MAIN, CUDA = "main.cpp", "cuda.cu"
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".cuh", ".inl", ".inc")

FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}$")]
Flags = Annotated[tuple[Annotated[str, Field(pattern=r"^[^\x00\n\r]+$")], ...], Field(max_length=100)]


class BuildRequest(BaseModel):
    """One call of `load_inline` or `load`. It comes from an untrusted process, so every field is checked."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[A-Za-z0-9_]{1,200}$")
    cpp_source: str = ""
    cuda_source: str | None = None
    functions: tuple[tuple[str, str], ...] | None = Field(None, description="Names to bind, each with its docstring.")
    sources: tuple[tuple[FileName, str], ...] = Field((), max_length=64, description="`load`'s files, with their text.")
    headers: tuple[tuple[FileName, str], ...] = Field((), max_length=64)
    cflags: Flags = ()
    cuda_cflags: Flags = ()
    ldflags: Flags = ()
    include_paths: Flags = ()
    with_cuda: bool = False
    is_python_module: bool = True
    error_handling: bool = True
    implicit_headers: bool = True

    @model_validator(mode="after")
    def _usable(self) -> Self:
        names = [name for name, _ in self.sources + self.headers]
        if len(set(names)) < len(names):
            raise ValueError("two files have the same name")
        if self.sources and (self.cpp_source or self.cuda_source or self.functions):
            raise ValueError("a request has either files or inline sources")
        if len(self.model_dump_json()) > MAX_REQUEST_CHARS:
            raise ValueError(f"the sources are longer than {MAX_REQUEST_CHARS} characters")
        return self

    @property
    def key(self) -> str:
        """A hash of everything that decides the library."""
        content = self.model_dump_json(exclude=None if self._name_matters() else {"name"})
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def module_name(self) -> str:
        """The name to compile under, which requests with one key share."""
        return self.name if self._name_matters() else f"extension_{self.key[:16]}"

    def _name_matters(self) -> bool:
        text = "\n".join([*self.files().values(), *self.cflags, *self.cuda_cflags, *self.ldflags])
        text = re.sub(r"PYBIND11_MODULE\s*\(\s*TORCH_EXTENSION_NAME\b", "", text)
        return any(word in text for word in ("TORCH_EXTENSION_NAME", "PYBIND11_MODULE", "PYBIND11_PLUGIN", "PyInit"))

    def files(self) -> dict[str, str]:
        """The files that torch would compile, line for line, so that every build route reports the same lines."""
        if self.sources:
            return dict(self.sources + self.headers)
        files = {MAIN: self.main_source() + self._module_definition()}
        if self.cuda_source is not None:
            implicit = ("torch/types.h", "cuda.h", "cuda_runtime.h") if self.implicit_headers else ()
            files[CUDA] = "".join(f"#include <{header}>\n" for header in implicit) + self.cuda_source
        return files

    def main_source(self) -> str:
        """main.cpp without the bindings that torch generates."""
        return ("#include <torch/extension.h>\n" if self.implicit_headers else "") + self.cpp_source

    def _module_definition(self) -> str:
        if self.functions is None:
            return ""
        target = "torch::wrap_pybind_function({})" if self.error_handling else "{}"
        lines = [f'm.def("{name}", {target.format(name)}, "{doc}");' for name, doc in self.functions]
        return "\n".join(["", "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"])


def inline_request(
    name: str,
    cpp_sources: str | list[str],
    cuda_sources: str | list[str] | None = None,
    sycl_sources: str | list[str] | None = None,
    functions: str | list[str] | dict[str, str] | None = None,
    extra_cflags: list[str] | None = None,
    extra_cuda_cflags: list[str] | None = None,
    extra_sycl_cflags: list[str] | None = None,
    extra_ldflags: list[str] | None = None,
    extra_include_paths: list[str] | None = None,
    build_directory: str | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> BuildRequest:
    """The request for a call of `torch.utils.cpp_extension.load_inline`."""
    if sycl_sources or with_sycl:
        raise ValueError("SYCL extensions are not supported")
    if isinstance(functions, str):
        functions = [functions]
    if isinstance(functions, list):
        functions = {function: function for function in functions}
    if functions is not None and not isinstance(functions, dict):
        raise ValueError(f"functions must be a list or a dict, not {type(functions).__name__}")
    return BuildRequest(
        name=name,
        cpp_source=_joined("cpp_sources", cpp_sources),
        cuda_source=_joined("cuda_sources", cuda_sources) if cuda_sources else None,
        functions=None if functions is None else tuple((str(f), str(doc)) for f, doc in functions.items()),
        cflags=_flags(extra_cflags),
        cuda_cflags=_flags(extra_cuda_cflags),
        ldflags=_flags(extra_ldflags),
        include_paths=_flags(extra_include_paths),
        with_cuda=bool(cuda_sources if with_cuda is None else with_cuda),
        is_python_module=bool(is_python_module),
        error_handling=bool(with_pytorch_error_handling),
        implicit_headers=not no_implicit_headers,
    )


def files_request(
    name: str,
    sources: str | list[str],
    extra_cflags: list[str] | None = None,
    extra_cuda_cflags: list[str] | None = None,
    extra_sycl_cflags: list[str] | None = None,
    extra_ldflags: list[str] | None = None,
    extra_include_paths: list[str] | None = None,
    build_directory: str | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> BuildRequest:
    """The request for a call of `torch.utils.cpp_extension.load`. Call it where the submission's files are."""
    if with_sycl or is_standalone:
        raise ValueError("SYCL extensions and standalone programs are not supported")
    paths = [Path(source) for source in ([sources] if isinstance(sources, str) else sources)]
    if not paths:
        raise ValueError("sources is empty")
    texts = tuple((path.name, path.read_text()) for path in paths)
    beside = {file for path in paths for file in path.parent.iterdir() if file.suffix in _HEADER_SUFFIXES}
    return BuildRequest(
        name=name,
        sources=texts,
        headers=_included(texts, {file.name: file for file in beside - set(paths) if file.is_file()}),
        cflags=_flags(extra_cflags),
        cuda_cflags=_flags(extra_cuda_cflags),
        ldflags=_flags(extra_ldflags),
        include_paths=_flags(extra_include_paths),
        with_cuda=any(path.suffix in (".cu", ".cuh") for path in paths) if with_cuda is None else bool(with_cuda),
        is_python_module=bool(is_python_module),
    )


def load_built(request: BuildRequest, path: str | Path, module_name: str) -> Any:
    """What `load_inline` returns: the module, or the library's path once its operators are registered."""
    import torch  # also loads the libraries that the extension links to

    if not request.is_python_module:
        torch.ops.load_library(str(path))
        return str(path)
    # pybind11 hands back an earlier module of the same full name, while Python finds the entry point by the last part.
    spec = importlib.util.spec_from_file_location(f"build_{request.key[:16]}.{module_name}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__name__ = request.name
    return module


def _joined(argument: str, sources: str | list[str]) -> str:
    if not isinstance(sources, str | list):
        raise TypeError(f"{argument} must be a string or a list of strings, not {type(sources).__name__}")
    return sources if isinstance(sources, str) else "\n".join(sources)


def _flags(flags: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(text for flag in flags or () if (text := os.fspath(flag).strip()))


def _included(sources: Iterable[tuple[str, str]], candidates: dict[str, Path]) -> tuple[tuple[str, str], ...]:
    """Only the headers that are named somewhere, so that a neighbour's files do not change the key."""
    found: dict[str, str] = {}
    unread = [text for _, text in sources]
    while unread:
        text = unread.pop()
        for name in [name for name in candidates if name in text and name not in found]:
            found[name] = candidates[name].read_text()
            unread.append(found[name])
    return tuple(sorted(found.items()))
