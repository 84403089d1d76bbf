"""Which compilers this host has, and the flags that the installed torch gives them."""

import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from kernelbench_env.compiler.cache import made_once
from kernelbench_env.compiler.workshop import BuildJob, Workshop, workshop
from kernelbench_env.confinement.host_paths import find_program
from kernelbench_env.errors import HostError

DEFAULT_CAPABILITY = "9.0"
DRIVER = Path(__file__).with_name("torch_driver.py")


class Commands(BaseModel):
    """torch's flags for one kind of extension, without the extension's name."""

    model_config = ConfigDict(frozen=True)

    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ldflags: tuple[str, ...]


class Toolchain(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: str = Field(description="A hash of torch, Python, the compilers and the architecture.")
    host_key: str = Field(description="The same without CUDA, which the precompiled headers do not depend on.")
    torch_version: str
    cxx: str
    cxx_version: str
    is_gcc: bool
    cuda_home: Path | None
    nvcc_version: str | None
    capability: str
    cuda_problem: str = Field(description="Why CUDA cannot be built here. Empty if it can.")
    cuda_is_broken: bool = Field(description="A CUDA toolkit is named or installed, but not usable.")
    cpp: Commands
    cuda: Commands | None
    variables: dict[str, str]
    readable: tuple[Path, ...]

    def __str__(self) -> str:
        cuda = f"nvcc {self.nvcc_version} in {self.cuda_home}, for {self.capability}" if self.cuda else "no CUDA"
        return f"torch {self.torch_version}, {self.cxx_version}, {cuda}"

    @property
    def nvcc(self) -> str:
        return f"{self.cuda_home}/bin/nvcc"

    def workshop(self, job: BuildJob, *readable: Path) -> AbstractContextManager[Workshop]:
        return workshop(job, (*self.readable, *readable), self.variables)

    def check_present(self) -> None:
        """A compiler that has gone since the probe must not read as a compile error."""
        for program in (self.cxx, *([self.nvcc] if self.cuda else [])):
            if not os.access(program, os.X_OK):
                raise HostError(f"{program} has gone.")


def probe(job: BuildJob, folder: Path, capability: str | None) -> Toolchain:
    """Asks torch once, and again only when torch or a compiler has changed."""
    capability = capability or DEFAULT_CAPABILITY
    cxx = _program(os.environ.get("CXX") or "g++", "a C++ compiler; install g++")
    ninja = _program("ninja", "torch's build tool; pip install ninja")
    _program("nm", "part of binutils")
    python_header = Path(sysconfig.get_path("include"), "Python.h")
    if not python_header.exists():
        raise HostError(f"{python_header} is missing. Install Python's development headers (python3-dev).")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise HostError("torch is not installed.")
    torch_folder = Path(spec.origin).parent

    cuda_home, cuda_problem, broken = None, "No CUDA compiler (nvcc) is installed on this host.", False
    try:
        cuda_home = _cuda_home(job)
    except HostError as error:
        cuda_problem, broken = str(error), True
    # The driver goes in by its text, so that reinstalling this package keeps the precompiled headers.
    host_key = _fingerprint([torch_folder / "version.py", Path(cxx), python_header], DRIVER.read_text(), _processor())
    key = _fingerprint([cuda_home / "bin/nvcc"] if cuda_home else [], host_key, capability)

    variables = {
        "PATH": os.pathsep.join(dict.fromkeys(os.path.dirname(program) for program in (ninja, cxx))),
        "CXX": cxx,
        "MAX_JOBS": "1",
        "TORCH_CUDA_ARCH_LIST": capability,
    }
    readable = [torch_folder, Path(ninja), Path(cxx).resolve().parent.parent]
    if cuda_home:
        variables |= {"CUDA_HOME": str(cuda_home), "NVCC_CCBIN": cxx}
        readable.append(cuda_home)
        # A slim toolkit has no cuBLAS, and a full one no cuDNN, but the wheels that torch depends on have both.
        wheels = sorted(torch_folder.parent.glob("nvidia/*/include"))
        if wheels and not all((cuda_home / "include" / name).exists() for name in ("cublas_v2.h", "cudnn.h")):
            links = _linkable(folder.resolve() / f"{key}-libraries", [include.with_name("lib") for include in wheels])
            variables |= {"CPLUS_INCLUDE_PATH": os.pathsep.join(map(str, wheels)), "LIBRARY_PATH": str(links)}
            readable.append(links)

    def describe(path: Path) -> None:
        with workshop(job, readable, variables) as shop:
            version = shop.must_run([cxx, "--version"], "run its C++ compiler")
            nvcc = shop.must_run([f"{cuda_home}/bin/nvcc", "--version"], "run nvcc") if cuda_home else ""
            shop.write("call.json", json.dumps({"cuda": cuda_home is not None}))
            shop.must_run(driver_command(shop, "describe"), "use torch's extension builder")
            found = json.loads((shop.folder / "described.json").read_text())
        path.write_text(json.dumps({**found, "cxx": version, "nvcc": nvcc}))

    found = json.loads(made_once(job, folder / f"{key}.json", describe).read_text())
    if "cuda" in found:
        cuda_problem = ""
    elif cuda_home:
        cuda_problem = f"torch {found['torch']} on this host was built without CUDA."
    release = re.search(r"release (\d+\.\d+)", found["nvcc"])
    return Toolchain(
        key=key,
        host_key=host_key,
        torch_version=found["torch"],
        cxx=cxx,
        cxx_version=found["cxx"].splitlines()[0],
        is_gcc="Free Software Foundation" in found["cxx"],
        cuda_home=cuda_home,
        nvcc_version=release[1] if release else None,
        capability=capability,
        cuda_problem=cuda_problem,
        cuda_is_broken=broken,
        cpp=_commands(found["cpp"]),
        cuda=_commands(found["cuda"]) if "cuda" in found else None,
        variables=variables,
        readable=tuple(path for path in readable if path != Path("/")),
    )


def driver_command(shop: Workshop, action: str) -> list[str]:
    shop.write(DRIVER.name, DRIVER.read_text())
    return [sys.executable, "-P", DRIVER.name, action]


def _program(name: str, hint: str) -> str:
    path = find_program(name)
    if path is None:
        raise HostError(f"{name} is not on PATH ({hint}).")
    return os.path.abspath(path)


def _cuda_home(job: BuildJob) -> Path | None:
    """The toolkit's real folder. torch guesses it from nvcc's path, which is wrong when that is a wrapper script."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{named}/bin/nvcc" if named else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not os.access(nvcc, os.X_OK):
        if named:
            raise HostError(f"CUDA_HOME is {named}, which has no bin/nvcc.")
        return None
    candidates = [Path(nvcc).resolve().parent.parent]
    if not _is_toolkit(candidates[0]):
        candidates += _wrapped_toolkits(job, Path(nvcc).resolve())
    for candidate in candidates:
        if _is_toolkit(candidate):
            return candidate
    raise HostError(f"{nvcc} has no cuda_runtime.h and libcudart.so beside it. Set CUDA_HOME to the CUDA toolkit.")


def _wrapped_toolkits(job: BuildJob, nvcc: Path) -> list[Path]:
    with workshop(job, [nvcc.parent]) as shop:
        steps = shop.run([str(nvcc), "--dryrun", "-E", "-x", "cu", "/dev/null"]).output
    with nvcc.open(errors="replace") as script:
        named = re.findall(r"(/[\w./+-]+/bin)/nvcc\b", script.read(4096))
    return [Path(folder).resolve().parent for folder in re.findall(r"^#\$ _HERE_=(.+)$", steps, re.MULTILINE) + named]


def _is_toolkit(home: Path) -> bool:
    def has(*patterns: str) -> bool:
        return any(any(home.glob(pattern)) for pattern in patterns)

    return (
        has("bin/nvcc")
        and has("include/cuda_runtime.h", "targets/*/include/cuda_runtime.h")
        and has("lib*/libcudart.so", "lib/*/libcudart.so")
    )


def _linkable(links: Path, folders: Iterable[Path]) -> Path:
    """Wheels have libcublas.so.13, but not the libcublas.so that -lcublas looks for."""
    links.mkdir(parents=True, exist_ok=True)
    for library in (library for folder in folders for library in folder.glob("lib*.so.*")):
        with suppress(FileExistsError):
            (links / f"{library.name.partition('.so.')[0]}.so").symlink_to(library)
    return links


def _processor() -> str:
    """What -march=native depends on, for a cache that several hosts share."""
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _fingerprint(files: Iterable[Path], *words: str) -> str:
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(json.dumps([sys.version, stamps, words]).encode()).hexdigest()[:16]


def _commands(ninja_variables: dict[str, str]) -> Commands:
    def flags(name: str) -> tuple[str, ...]:
        words = shlex.split(ninja_variables.get(name, ""))
        return tuple(word for word in words if not word.startswith("-DTORCH_EXTENSION_NAME="))

    return Commands(cflags=flags("cflags"), cuda_cflags=flags("cuda_cflags"), ldflags=flags("ldflags"))
