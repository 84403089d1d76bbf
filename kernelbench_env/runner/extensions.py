"""A runner's `load_inline` and `load`: they take finished builds, and never compile."""

import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kernelbench_env.compiler.request import BuildRequest, files_request, inline_request, load_built
from kernelbench_env.harness.messages import Extension, NeedsBuild


class Extensions:
    def __init__(
        self,
        built: Sequence[Extension],
        watched: bool,
        stop_for: Callable[[NeedsBuild], NoReturn],
        run_kernel: Callable[..., Any],
        launched: Callable[[], None],
    ) -> None:
        """An extension's functions are `watched` where no driver says what ran."""
        self._built, self._watch = built, watched
        self._stop_for, self._run_kernel, self._launched = stop_for, run_kernel, launched
        self._loaded: dict[str, Any] = {}

    def install(self) -> None:
        from torch.utils import cpp_extension

        cpp_extension.load_inline = lambda *args, **kwargs: self._load(inline_request(*args, **kwargs))
        cpp_extension.load = lambda *args, **kwargs: self._load(files_request(*args, **kwargs))

    def _load(self, request: BuildRequest) -> Any:
        request = _with_architectures(request)
        key, position = request.key, len(self._loaded)
        if key not in self._loaded:
            matches = [each for each in self._built if each.key == key]
            matches += [each for each in self._built if each.position == position]
            if not matches:
                self._stop_for(NeedsBuild(request=request, position=position))
            self._loaded[key] = self._open(request, matches[0])
        return self._loaded[key]

    def _open(self, request: BuildRequest, extension: Extension) -> Any:
        module = load_built(request, os.fspath(extension.path), extension.module_name)
        if not self._watch:
            return module
        members = vars(module) if isinstance(module, types.ModuleType) else {}
        functions = {name: member for name, member in members.items() if isinstance(member, types.BuiltinFunctionType)}
        for name, function in functions.items():
            setattr(module, name, self._watched(name, function))
        if not functions:
            self._launched()  # its classes or torch operators are called where we cannot see
        return module

    def _watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        launched, run_kernel = self._launched, self._run_kernel

        class Watched:
            """An object and not a function, which would bind `self` when stored on a class."""

            __name__ = name

            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                launched()
                return run_kernel(name, function, *args, **kwargs)

        return Watched()


def _with_architectures(request: BuildRequest) -> BuildRequest:
    """Builds are for the device's architecture, unless the submission asks torch for a special one, such as 9.0a."""
    listed = re.findall(r"(\d+)\.(\d[af]?)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not request.with_cuda or all(minor.isdigit() for _, minor in listed) or "arch" in " ".join(request.cuda_cflags):
        return request
    flags = [f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}" for major, minor in listed]
    return request.model_copy(update={"cuda_cflags": (*request.cuda_cflags, *flags)})
