"""The environment of a confined process: an allowlist, so that a new kind of secret is dropped by default."""

import os
import site
import sys
from pathlib import Path

from .host_paths import (
    COMPILER_VARIABLES,
    CUDA_VARIABLES,
    PACKAGE,
    SEARCH_VARIABLES,
    import_paths,
    listed_in,
    package_folders,
    within,
)
from .policy import SKIP_VARIABLE, Policy

_KEPT = (
    *SEARCH_VARIABLES,
    *CUDA_VARIABLES,
    *COMPILER_VARIABLES,
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_MODULE_LOADING",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHOME",
    "TORCH_CUDA_ARCH_LIST",
    "TRITON_LIBCUDA_PATH",
)


def environment(policy: Policy) -> dict[str, str]:
    """The whole environment to start a process with. With `gpu`, the caller adds CUDA_VISIBLE_DEVICES."""
    folder = policy.folder
    variables = {name: os.environ[name] for name in _KEPT if name in os.environ}
    variables |= {
        "PATH": _program_path(policy),
        "PYTHONPATH": _python_path(policy),
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "TRITON_CACHE_DIR": str(folder / ".cache/triton"),
        "TORCH_EXTENSIONS_DIR": str(folder / ".cache/torch_extensions"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / ".cache/inductor"),
        "CUDA_CACHE_PATH": str(folder / ".cache/cuda"),
        # getpass.getuser() raises for a uid that /etc/passwd lacks, unless these are set.
        "USER": "sandbox",
        "LOGNAME": "sandbox",
        "LANG": "C.UTF-8",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONNOUSERSITE": "1",
        # Otherwise importing torch.utils.cpp_extension starts CUDA, which spoils later forks.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Newer torch replaces some of its operators by what else is installed, which would move the baseline.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }
    if policy.skip_layers:
        # A server started with this environment builds the policies of the runners that it forks.
        variables[SKIP_VARIABLE] = ",".join(policy.skip_layers)
    if not policy.gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def _program_path(policy: Policy) -> str:
    entries = [Path(sys.executable).parent, *listed_in("PATH"), *map(Path, ("/usr/bin", "/bin", "/usr/sbin", "/sbin"))]
    return os.pathsep.join(dict.fromkeys(_visible(entries, policy)))


def _python_path(policy: Policy) -> str:
    entries = _visible(import_paths(), policy)
    if str(PACKAGE.parent) not in site.getsitepackages():
        layers = package_folders()  # those above this package's must still override it
        above = layers[: layers.index(PACKAGE.parent)] if PACKAGE.parent in layers else []
        entries += map(str, [*above, PACKAGE.parent])
    return os.pathsep.join(dict.fromkeys(entries))


def _visible(paths: list[Path], policy: Policy) -> list[str]:
    roots = [str(path) for path in (*policy.toolchain, *policy.readable)]
    return [str(path) for path in paths if within(str(path), roots)]
