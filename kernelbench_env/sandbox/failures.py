"""An exception in a runner, as a status and a few lines for the model."""

import traceback
from pathlib import Path

from kernelbench_env.sandbox import triton_hooks
from kernelbench_env.sandbox.messages import SUBMISSION_FILE, Failed

MAX_CHARS = 1200
BOILERPLATE = ("CUDA kernel errors might", "For debugging consider", "Compile with `TORCH_USE", "Search for `cuda")


def describe(error: BaseException) -> Failed:
    syntax = isinstance(error, SyntaxError) and (error.filename or "").endswith(SUBMISSION_FILE)
    compiling = syntax or triton_hooks.is_compile_error(error)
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
    if frames:
        text += f"\nAt line {frames[-1].lineno}, in {frames[-1].name}: {(frames[-1].line or '')[:200]}"
    text = text.replace(f"{Path.cwd()}/", "").encode(errors="replace").decode()
    return Failed(status="compile_error" if compiling else "runtime_error", message=text)
