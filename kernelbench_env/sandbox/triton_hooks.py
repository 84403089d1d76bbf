"""Learning when Triton compiles and launches. Triton is absent from CPU-only builds of torch."""

import contextlib
import importlib.util
import io
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelbench_env.sandbox.messages import SUBMISSION_FILE, TRITON_ARCHIVE

AVAILABLE = importlib.util.find_spec("triton") is not None
if AVAILABLE:
    import triton
    import triton.language


class TritonCompileError(Exception):
    """Marks an error from inside the compiler, whose type may be anything. The error is its cause."""


def warm_up() -> None:
    """Does before forking what Triton does once per process. None of it starts CUDA."""
    if not AVAILABLE:
        return
    # Only time is saved here. If a step cannot work, the known-good kernel reports why.
    with contextlib.suppress(Exception):
        from triton.backends.nvidia.driver import CudaDriver
        from triton.runtime.cache import triton_key

        triton_key()
        triton.runtime.driver.set_active(CudaDriver())  # compiles a C module


def install(note: Callable[[Any], None], run_kernel: Callable[..., Any], launched: Callable[[], None]) -> None:
    if not AVAILABLE:
        return
    compile_kernel, run = triton.compiler.compile, triton.JITFunction.run

    def noted_compile(*args: Any, **kwargs: Any) -> Any:
        note("compiling")
        try:
            return compile_kernel(*args, **kwargs)
        except triton.TritonError:
            raise  # the autotuner skips a configuration by the type of its error
        except Exception as error:
            raise TritonCompileError(str(error)) from error
        finally:
            note("compiled")

    def noted_run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run_kernel(function.fn.__name__, run, function, *args, **kwargs)
        if not kwargs.get("warmup") and function.fn.__code__.co_filename.endswith(SUBMISSION_FILE):
            launched()
        return result

    triton.compiler.compile, triton.JITFunction.run = noted_compile, noted_run


def compile_only(capability: str) -> None:
    """From now on a launch compiles its kernel for this GPU, with every autotuning configuration, and runs nothing."""
    if not AVAILABLE:
        return
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaLauncher

    class AbsentGpu:
        def get_current_device(self) -> int:
            return 0

        def get_current_stream(self, device: int) -> int:
            return 0

        def get_current_target(self) -> Any:
            return GPUTarget("cuda", int(capability.replace(".", "")), 32)

        def get_benchmarker(self) -> Callable[..., list[float]]:
            return lambda launch, **_: launch() or [1.0] * 3

    run, launchers = triton.JITFunction.run, set()

    def compile_launch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel = run(function, *args, **kwargs | {"warmup": True})
        if kernel.hash not in launchers:
            launchers.add(kernel.hash)
            with contextlib.suppress(Exception):  # some versions compile C here, which needs the driver's library
                CudaLauncher(kernel.src, kernel.metadata)
        return kernel

    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.run = compile_launch


def pack_cache(folder: Path) -> None:
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    if cache.is_dir():
        # A scout may be stopped at any moment, and half an archive would fail the submission on the device.
        partial = folder / f"{TRITON_ARCHIVE}.part"
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in cache.glob("*/*"):
                archive.write(file, file.relative_to(cache))
        partial.replace(folder / TRITON_ARCHIVE)


def unpack_cache(packed: bytes) -> None:
    """Only ever in a runner of the submission that packed it."""
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(cache)
    for index in cache.glob("*/__grp__*"):  # lists its files by absolute path
        names = json.loads(index.read_text())["child_paths"]
        index.write_text(json.dumps({"child_paths": {name: str(index.parent / name) for name in names}}))


def is_compile_error(error: BaseException) -> bool:
    return isinstance(error, TritonCompileError) or (AVAILABLE and isinstance(error, triton.TritonError))
