"""What a kernel language is. CONTRIBUTING.md shows how to add one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from kernelbench_env.system.resources import data_folder, read_text

CANARY_PROBLEM = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * x + 1

def get_inputs():
    return [torch.rand(1 << 16)]

def get_init_inputs():
    return []
"""


@dataclass(frozen=True)
class LanguageEvents:
    """How a language tells the runner what its compiler and its kernels do. On a GPU, the driver reports kernels."""

    compiling: Callable[[bool], None]
    """Call it with True and then False around a compilation, which the deadline of a call does not count."""
    run_kernel: Callable[..., Any]
    """`run_kernel(name, function, *args, **kwargs)` calls the function, and times it under that name if asked to."""
    launched: Callable[[], None]
    """A kernel that the submission wrote has run."""
    borrowed: Callable[[str], None] = lambda kernel: None
    """The GPU kernel of this name is an installed package's, and not the submission's."""
    tuning: Callable[[], None] = lambda: None
    """Call it before timing kernels to choose among them. It returns once no other runner is working on the device."""


class KernelLanguage:
    """A subclass sets the first three attributes, and overrides what it needs of the rest.

    Every process imports its module, so it imports its compiler only inside the methods.
    """

    name: ClassVar[str]
    device: ClassVar[Literal["cuda", "cpu"]]
    instructions: ClassVar[str]
    """How to write and build a kernel: the prompt's text, as a Jinja template."""
    builds_extensions: ClassVar[bool] = False
    """Its kernels go through `load_inline`, so the scorer precompiles torch's headers at the start."""
    extra: ClassVar[str | None] = None
    """Of a bundled language whose compiler is optional. It is loaded only where it is the chosen one."""

    @property
    def example(self) -> Path:
        """A folder with the prompt's worked example, as `problem.py` and `solution.py`."""
        return data_folder("prompts") / "examples" / self.name

    def canary(self) -> tuple[str, str]:
        """A problem and a solution that a device must grade as correct, at any precision, before anything else."""
        return read_text(self.example / "problem.py"), read_text(self.example / "solution.py")

    def warm_up(self) -> None:
        """Runs once, before runners are forked. The place for slow imports. It must not start CUDA."""

    # The rest runs in a submission's process, so nothing that it reports is trusted.

    def watch(self, events: LanguageEvents) -> None:
        """Hooks its compiler and, on the CPU, its launches, before the submission is imported."""

    def is_compile_error(self, error: BaseException) -> bool:
        return False

    def compile_only(self, capability: str) -> None:
        """Away from the GPU: from now on a launch compiles its kernel for that compute capability, and runs nothing."""

    def cache_folder(self) -> Path | None:
        """Under $HOME, where `compile_only` leaves what it made. It goes to the submission's runners on the device."""
        return None

    def cache_arrived(self) -> None:
        """The cache has been unpacked, under another path than the one that it was made in."""


class CompilerFailed(Exception):
    """Marks an error from inside a compiler, whose type may be anything. The error is its cause."""


def noted_compiler(
    compiler: Callable[..., Any],
    events: LanguageEvents,
    marker: type[Exception] = CompilerFailed,
    *unmarked: type[Exception],
) -> Any:
    @functools.wraps(compiler)
    def noted(*args: Any, **kwargs: Any) -> Any:
        events.compiling(True)
        try:
            return compiler(*args, **kwargs)
        except unmarked:
            raise
        except Exception as error:
            raise marker(str(error)) from error
        finally:
            events.compiling(False)

    return noted


def failed_on_gpu(error: BaseException) -> bool:
    """For a compiler that may fail merely for want of a GPU."""
    import torch

    return isinstance(error, CompilerFailed) and torch.cuda.is_initialized()
