"""Learning when Triton compiles and launches. Triton is absent from CPU-only builds of torch."""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any

from kernelbench_env.sandbox.messages import SUBMISSION_FILE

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


def is_compile_error(error: BaseException) -> bool:
    return isinstance(error, TritonCompileError) or (AVAILABLE and isinstance(error, triton.TritonError))
