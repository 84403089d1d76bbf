"""Calling a submission once for each workload, on tensors without data, away from the GPU.

That compiles the kernels of languages such as Triton, and reaches builds that it starts in `__init__`. It only saves
the device time: a kernel that is missed here is compiled there.
"""

import io
import signal
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from kernelbench_env.harness.device import DTYPES, init_arguments, set_tf32_flags
from kernelbench_env.harness.gradients import call_with_any_upstream
from kernelbench_env.harness.messages import COMPILED_ARCHIVE, Target
from kernelbench_env.harness.workloads import sized, workloads_of
from kernelbench_env.languages import KernelLanguage, LanguageEvents
from kernelbench_env.protocols import PROTOCOLS
from kernelbench_env.runner.absent_gpu import AbsentGpu, cast
from kernelbench_env.runner.loading import Imported
from kernelbench_env.runner.tamper import switch_off_compile
from kernelbench_env.verdict import Sizes


class DryRunner:
    def __init__(
        self, target: Target, languages: Sequence[KernelLanguage], folder: Path, compiling: Callable[[bool], None]
    ) -> None:
        """Before the submission is imported."""
        self._dtype, self._languages, self._folder = DTYPES[target.precision], languages, folder
        self._note_compiling, self._gradients = compiling, target.gradients
        self._seconds = 0.0
        self.gpu = AbsentGpu(target.capability)
        self.gpu.install()
        switch_off_compile()  # as on the device
        for language in languages:
            language.watch(LanguageEvents(self._compiling, lambda _, run, /, *a, **k: run(*a, **k), lambda: None))
            language.compile_only(target.capability)
        # A kernel may take one as a constant, and would be compiled again for the other value.
        set_tf32_flags(PROTOCOLS[target.protocol], target.precision)

    def run(self, imported: Imported, seconds: float, stop: Callable[[], NoReturn]) -> None:
        """Packs what it has compiled, however it ends. A long loop is stopped `seconds` after its last compile."""

        def out_of_time(*_: object) -> NoReturn:
            pack_caches(self._languages, self._folder)
            stop()

        self._seconds = seconds
        signal.signal(signal.SIGALRM, out_of_time)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            for sizes in workloads_of(imported.problem):
                self._call(imported, sizes)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            pack_caches(self._languages, self._folder)

    def _call(self, imported: Imported, sizes: Sizes) -> None:
        with torch.no_grad(), torch.device("meta"), self.gpu:
            self.gpu.in_forward = False
            arguments, keywords = init_arguments(imported.problem, sizes)
            model = imported.module.ModelNew(*arguments, **keywords).to("meta")
            with sized(imported.problem, sizes):
                inputs = list(imported.problem["get_inputs"]())
            if self._dtype != torch.float32:  # as on the device, where a submission's half weights otherwise stay half
                model, inputs = model.to(self._dtype), cast(inputs, self._dtype)
            self.gpu.in_forward = True
            call_with_any_upstream(model, inputs, self._gradients)

    def _compiling(self, begins: bool) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0 if begins else self._seconds)
        self._note_compiling(begins)


def pack_caches(languages: Sequence[KernelLanguage], folder: Path) -> None:
    caches = filter(None, (language.cache_folder() for language in languages))
    if files := [file for cache in caches for file in cache.rglob("*") if file.is_file()]:
        # A scout may be stopped at any moment, and half an archive would fail the submission on the device.
        partial = folder / f"{COMPILED_ARCHIVE}.part"
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in files:
                archive.write(file, file.relative_to(folder))
        partial.replace(folder / COMPILED_ARCHIVE)


def unpack_caches(languages: Sequence[KernelLanguage], folder: Path, packed: bytes) -> None:
    """Only ever in a runner of the submission that packed them."""
    if not packed:
        return
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
    for language in languages:
        language.cache_arrived()
