"""TileLang, which compiles in the submission's process, on the device's time."""

import os

from kernelbench_env.languages.base import KernelLanguage, LanguageEvents, failed_on_gpu, noted_compiler


class TileLang(KernelLanguage):
    name = extra = "tilelang"
    device = "cuda"
    instructions = "Write your kernels in TileLang, as `@T.prim_func` functions that `@tilelang.jit` compiles."

    def warm_up(self) -> None:
        import tilelang.language  # noqa: F401

    def watch(self, events: LanguageEvents) -> None:
        from tilelang import JITKernel

        os.environ["TILELANG_CACHE_DIR"] = os.path.expanduser("~/.tilelang")  # it read $HOME before the fork
        JITKernel.__init__ = noted_compiler(JITKernel.__init__, events)

    def is_compile_error(self, error: BaseException) -> bool:
        return failed_on_gpu(error)
