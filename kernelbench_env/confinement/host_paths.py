"""Finds the parts of this host that Python, the compilers and the CUDA driver read."""

import contextlib
import functools
import glob
import importlib.util
import os
import shutil
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

PACKAGE = Path(__file__).absolute().parents[1]

# /usr and /etc are not taken whole: images keep projects in /usr/src and credentials in /etc.
_SYSTEM = (
    "/bin /sbin /lib* /nix/store /opt/rh /usr/bin /usr/sbin /usr/lib* /usr/include /usr/share /usr/*-linux-gnu "
    "/usr/local/bin /usr/local/sbin /usr/local/lib* /usr/local/include /usr/local/cuda* /usr/local/nvidia "
    "/etc/alternatives /etc/ld.so.* /etc/passwd /etc/group /etc/nsswitch.conf /etc/localtime /etc/os-release "
    "/opt/nvidia/nsight-compute /etc/mime.types /etc/python3* /etc/nvidia"
)
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "nvvm", "targets", "pyvenv.cfg")
SEARCH_VARIABLES = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
CUDA_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
COMPILER_VARIABLES = ("CC", "CXX", "CUDAHOSTCXX", "NVCC_CCBIN", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


def toolchain_paths() -> tuple[Path, ...]:
    """The system, the Python environment and the compilers, without the folders where the user keeps files."""
    names = ("PATH", "PYTHONPATH", *SEARCH_VARIABLES, *CUDA_VARIABLES, *COMPILER_VARIABLES)
    return _find((os.getcwd(), *(os.environ.get(name, "") for name in names)))


def import_paths() -> list[Path]:
    """Where this process finds packages that a fresh interpreter with another HOME would miss."""
    user_site = [Path(site.getusersitepackages())] if site.ENABLE_USER_SITE else []
    return [path for path in (*listed_in("PYTHONPATH"), *user_site) if path.exists()]


def package_folders() -> list[Path]:
    """Where packages are installed, in the order of import. A layered environment adds some through `.pth` files.

    The other folders on the path, such as the program's own or an editable project's, are the user's.
    """
    own = site.getsitepackages()
    layers = [
        entry
        for entry in sys.path[1:]
        if entry in own or (glob.glob("*.dist-info", root_dir=entry) and not _holds_user_files(Path(entry)))
    ]
    return [Path(folder).absolute() for folder in dict.fromkeys([*layers, *own])]


def find_program(name: str) -> str | None:
    """The programs of the Python environment and of its layers count, even when it is not activated."""
    layers = [folder.parents[2] / "bin" for folder in package_folders() if folder.match("lib*/python*/*-packages")]
    folders = os.pathsep.join(map(str, [Path(sys.executable).parent, *layers]))
    return shutil.which(name) or shutil.which(name, path=folders)


def listed_in(variable: str) -> list[Path]:
    return [Path(os.path.abspath(entry)) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


@functools.lru_cache(maxsize=4)
def _find(_settings: tuple[str, ...]) -> tuple[Path, ...]:
    found = [Path(match) for pattern in _SYSTEM.split() for match in sorted(glob.glob(pattern))]
    found += [PACKAGE, Path(sys.executable), *package_folders(), *_editable_packages()]
    prefixes = [Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_exec_prefix)]
    for prefix in prefixes + [path for name in CUDA_VARIABLES for path in listed_in(name)]:
        found += _parts(prefix) if _holds_user_files(prefix) else [prefix]
    for program in _compilers():
        found += [program, *_parts(program.resolve().parent.parent)]
    searched = [path for name in SEARCH_VARIABLES for path in listed_in(name)] + list(_linker_folders())
    found += [path for path in import_paths() + searched if not _holds_user_files(path)]
    # Some hosts link the driver in from elsewhere, and it loads its other libraries from beside itself.
    drivers = [folder / "libcuda.so.1" for folder in searched if os.path.exists(folder / "libcuda.so.1")]
    found += [path for driver in drivers for path in (driver, driver.resolve().parent) if not _holds_user_files(path)]
    return tuple(dict.fromkeys(path for path in found if os.path.exists(path)))


def _holds_user_files(folder: Path) -> bool:
    private = [os.getcwd(), os.path.expanduser("~"), "/usr/src", "/tmp"]
    if (PACKAGE.parent / "pyproject.toml").exists():
        private.append(str(PACKAGE.parent))
    return any(within(os.path.realpath(path), [os.path.realpath(folder)]) for path in private)


def _parts(prefix: Path) -> list[Path]:
    return [prefix / part for part in _PREFIX_PARTS]


def _linker_folders() -> Iterator[Path]:
    for name in sorted(glob.glob("/etc/ld.so.conf.d/*.conf")):
        with contextlib.suppress(OSError), open(name, errors="replace") as file:
            yield from (Path(line.strip()) for line in file if line.startswith("/"))


def _compilers() -> Iterator[Path]:
    chosen = [word for name in COMPILER_VARIABLES for word in os.environ.get(name, "").split()]
    for name in ("gcc", "g++", "nvcc", "ninja", *chosen):
        if program := find_program(name):
            yield Path(program).absolute()


def _editable_packages() -> Iterator[Path]:
    """Torch and Triton are often built from source, and then live outside site-packages."""
    for name in ("torch", "triton"):
        if spec := importlib.util.find_spec(name):
            yield from map(Path, spec.submodule_search_locations or ())
