"""CUTLASS's CuTe DSL, which compiles in the submission's process, on the device's time.

It is not imported before runners are forked, since it asks the driver for the device.
"""

from kernelbench_env.languages.base import KernelLanguage, LanguageEvents, failed_on_gpu, noted_compiler


class Cute(KernelLanguage):
    name = extra = "cute"
    device = "cuda"
    instructions = (
        "Write your kernels in CUTLASS's CuTe DSL, as `@cute.kernel` functions that a `@cute.jit` function launches. "
        "Compile that once, with `cute.compile`."
    )

    def watch(self, events: LanguageEvents) -> None:
        from cutlass import cute

        compiler = type(cute.compile)
        compiler.__call__ = noted_compiler(compiler.__call__, events)

    def is_compile_error(self, error: BaseException) -> bool:
        return failed_on_gpu(error)
