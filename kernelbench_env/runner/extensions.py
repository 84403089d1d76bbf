"""A runner's `load_inline` and `load`: they take finished builds, and never compile."""

import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kernelbench_env.compiler.request import BuildRequest, files_request, inline_request, load_built
from kernelbench_env.harness.messages import Extension, NeedsBuild

# A kernel launch, or a vendor library that the submission drives itself.
LAUNCHES = re.compile(r"_*cu(da)?(Graph)?Launch|cublas|cudnn|cufft|cusparse|cusolver")


class Extensions:
    def __init__(
        self,
        built: Sequence[Extension],
        for_gpu: bool,
        stop_for: Callable[[NeedsBuild], NoReturn],
        run_kernel: Callable[..., Any],
        launched: Callable[[], None],
    ) -> None:
        self._built, self._for_gpu = built, for_gpu
        self._stop_for, self._run_kernel, self._launched = stop_for, run_kernel, launched
        self._loaded: dict[str, Any] = {}

    def install(self) -> None:
        from torch.utils import cpp_extension

        cpp_extension.load_inline = lambda *args, **kwargs: self._load(inline_request(*args, **kwargs))
        cpp_extension.load = lambda *args, **kwargs: self._load(files_request(*args, **kwargs))

    def _load(self, request: BuildRequest) -> Any:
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
        if self._for_gpu and not any(map(LAUNCHES.match, extension.imports)):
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
