"""An exception in a submission's process, as a status and a few lines for the model."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from kernelbench_env.harness.gradients import Misfit
from kernelbench_env.harness.messages import Failed
from kernelbench_env.languages import KernelLanguage
from kernelbench_env.runner.loading import Refused
from kernelbench_env.submission import SUBMISSION_FILE

FULL_BYTES = 1 << 30
MAX_CHARS, KERNELS_SHOWN = 1200, 4
BOILERPLATE = ("CUDA kernel errors might", "For debugging consider", "Compile with `TORCH_USE", "Search for `cuda")


def failure(error: BaseException, languages: Sequence[KernelLanguage], kernels: Sequence[str]) -> Failed:
    """`kernels` are those of its own that it has launched on a GPU."""
    if isinstance(error, Refused):
        return error.reply
    if isinstance(error, Misfit):
        return Failed(status="wrong", message=str(error))
    syntax = isinstance(error, SyntaxError) and (error.filename or "").endswith(SUBMISSION_FILE)
    compiling = syntax or any(language.is_compile_error(error) for language in languages)
    text = "".join(traceback.format_exception_only(error))
    if compiling and not syntax:
        cause = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if cause is not error and str(cause) not in text:
            text += f"{type(cause).__name__}: {cause}"
    text = text.partition("Exception raised from")[0][: 20 * MAX_CHARS]
    text = "\n".join(line for line in text.splitlines() if line.strip() and not line.startswith(BOILERPLATE))
    if len(text) > MAX_CHARS:
        text = f"{text[: MAX_CHARS // 2]}\n...\n{text[-MAX_CHARS // 2 :]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(SUBMISSION_FILE)]
    if kernels and _has_faulted():  # which surfaces later, at an innocent line
        text += _culprits(kernels)
    elif frames:
        text += f"\nAt line {frames[-1].lineno}, in {frames[-1].name}: {(frames[-1].line or '')[:200]}"
    text = text.replace(f"{Path.cwd()}/", "").encode(errors="replace").decode()
    if compiling:
        return Failed(status="compile_error", message=text)
    return Failed(status="runtime_error", message=text, short_of_memory=_is_short_of_memory(error))


def _has_faulted() -> bool:
    try:
        torch._C._cuda_synchronize()
    except RuntimeError:
        return True
    return False


def _culprits(kernels: Sequence[str]) -> str:
    lines = linecache.getlines(str(Path.home() / SUBMISSION_FILE))

    def places(kernel: str) -> str:
        name = re.escape(kernel.rpartition(":")[2])
        patterns = {"defined": rf"\b{name}\s*\(", "launched": rf"\b{name}\s*[\[<]"}
        found = {word: [n for n, line in enumerate(lines, 1) if re.search(patterns[word], line)] for word in patterns}
        return "".join(f", {word} at line {numbers[0]}" for word, numbers in found.items() if numbers)

    listed = "; or ".join(f"`{kernel}`{places(kernel)}" for kernel in kernels[:KERNELS_SHOWN])
    return f"\nThe likely cause is your kernel {listed}{'; or another' * (len(kernels) > KERNELS_SHOWN)}."


def _is_short_of_memory(error: BaseException) -> bool:
    """Libraries report that in many ways, so a card that is full counts too."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    with contextlib.suppress(RuntimeError):  # its context may be lost
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < FULL_BYTES
    return False
