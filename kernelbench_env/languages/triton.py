"""Triton, which compiles in the submission's process. CPU-only builds of torch do not bring it."""

import contextlib
import importlib.util
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelbench_env.confinement.host_paths import package_folders
from kernelbench_env.languages import autotuning, contest
from kernelbench_env.languages.base import (
    CANARY_PROBLEM,
    KernelLanguage,
    LanguageEvents,
    noted_compiler,
)
from kernelbench_env.submission import SUBMISSION_FILE

_INSTALLED = importlib.util.find_spec("triton") is not None
# A first launch needs Triton's. Kernels in Inductor's style need torch's, and a dry run needs the Dynamo in them.
_SLOW_IMPORTS = (
    "triton.compiler.code_generator",
    "triton.experimental.gluon",
    "torch._inductor.runtime.triton_helpers",
    "torch._inductor.runtime.triton_heuristics",
    "torch._inductor.select_algorithm",
)
_CANARY = """import torch
import triton
import triton.language as tl

@triton.jit
def square_plus_one(source, target):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(source + offsets)
    tl.store(target + offsets, x * x + 1)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        square_plus_one[(x.numel() // 256,)](x, y)
        return y
"""


class TritonCompileError(Exception):
    """Triton needs no GPU to compile, so this is final wherever it is raised."""


class Triton(KernelLanguage):
    name = "triton"
    device = "cuda"
    instructions = "Write your kernels in Triton, as `@triton.jit` functions."

    def canary(self) -> tuple[str, str]:
        return CANARY_PROBLEM, _CANARY

    def warm_up(self) -> None:
        # Only time is saved here. If a step cannot work, the canary reports why.
        with contextlib.suppress(Exception):
            import triton.language
            from triton.backends.nvidia.driver import CudaDriver
            from triton.runtime.cache import triton_key

            triton_key()
            for module in _SLOW_IMPORTS:
                with contextlib.suppress(ImportError):
                    importlib.import_module(module)
            triton.runtime.driver.set_active(CudaDriver())  # compiles a C module

    def watch(self, events: LanguageEvents) -> None:
        if not _INSTALLED:
            return
        import torch
        import triton

        def compiling(begins: bool) -> None:
            if os.getpid() == runner:  # and not one of the processes that compile for it
                events.compiling(begins)

        runner, self._compiling = os.getpid(), compiling
        autotuning.skip_dropped(self.cache_folder())
        # The autotuner skips a configuration by the type of its error.
        errors = TritonCompileError, triton.TritonError
        compiler = autotuning.remembering_refusals(triton.compiler.compile, self.cache_folder())
        compile_kernel = noted_compiler(compiler, replace(events, compiling=compiling), *errors)

        def compile_and_attribute(src: Any, *args: Any, **kwargs: Any) -> Any:
            kernel = compile_kernel(src, *args, **kwargs)
            if isinstance(src, triton.compiler.ASTSource) and src.fn.fn.__code__.co_filename.startswith(packages):
                events.borrowed(kernel.name)
            return kernel

        packages = (*map(str, package_folders()), *torch.__path__)
        triton.compiler.compile = compile_and_attribute
        if torch.cuda.is_initialized():
            contest.replace_tuning(events.tuning)
            with contextlib.suppress(Exception):  # a first launch would ask ptxas and the driver for these
                triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()).hash()
                triton.compiler.compiler.max_shared_mem(0)

    def is_compile_error(self, error: BaseException) -> bool:
        if not _INSTALLED:
            return False
        import triton

        return isinstance(error, TritonCompileError | triton.TritonError)

    def compile_only(self, capability: str) -> None:
        if not _INSTALLED:
            return
        import torch
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.driver import CudaLauncher

        class AbsentDriver:
            def get_current_device(self) -> int:
                return 0

            def get_active_torch_device(self) -> Any:
                return torch.device("cuda", 0)

            def get_current_stream(self, device: int) -> int:
                return 0

            def get_current_target(self) -> Any:
                return GPUTarget("cuda", int(capability.replace(".", "")), 32)

        run, launchers, fits = triton.JITFunction.run, set(), True

        def compile_launch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal fits
            kernel = run(function, *args, **kwargs | {"warmup": True})
            fits = autotuning.fits(kernel.metadata, capability)
            if kernel.hash not in launchers:
                launchers.add(kernel.hash)
                with contextlib.suppress(Exception):  # some versions compile C here, which needs the driver's library
                    CudaLauncher(kernel.src, kernel.metadata)
            return kernel

        # Unpacking a product's intermediate code takes the device longer than loading it. Only `kernel.asm` shows that.
        if not re.search(rb"\basm\b", (Path.home() / SUBMISSION_FILE).read_bytes()):
            os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
        triton.runtime.driver.set_active(AbsentDriver())
        triton.JITFunction.run = compile_launch
        autotuning.compile_side_by_side(self.cache_folder(), self._compiling, lambda: fits)

    def cache_folder(self) -> Path:
        return Path(os.environ["TRITON_CACHE_DIR"])

    def cache_arrived(self) -> None:
        for index in self.cache_folder().glob("*/__grp__*"):  # lists its files by absolute path
            names = json.loads(index.read_text())["child_paths"]
            index.write_text(json.dumps({"child_paths": {name: str(index.parent / name) for name in names}}))
