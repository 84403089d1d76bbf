"""What a confined process may use. Built on the trusted side, and carried to the process as JSON."""

import glob
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .host_paths import toolchain_paths, within

LAYERS = ("mounts", "network", "limits", "uid", "capabilities", "landlock", "seccomp")
SKIP_VARIABLE = "KERNELBENCH_ENV_SKIP_LAYERS"
GIB = 1 << 30


def _skipped_on_this_host() -> tuple[str, ...]:
    return tuple(name.strip() for name in os.environ.get(SKIP_VARIABLE, "").split(",") if name.strip())


def _default_processes() -> int:
    # OpenMP, BLAS and the CUDA driver each start a pool of threads sized by the core count.
    return 256 + 4 * (os.cpu_count() or 1)


@dataclass(frozen=True)
class Policy:
    folder: Path
    """The working directory, and the only place that can be written."""
    readable: tuple[Path, ...] = ()
    """Files and folders that can be read and executed, besides the toolchain. They must exist beforehand."""
    gpu: bool = False
    memory_bytes: int | None = 32 * GIB
    """Host memory for each process, on top of what is mapped when confinement starts."""
    file_bytes: int = 4 * GIB
    processes: int = field(default_factory=_default_processes)
    """Processes and threads together."""
    open_files: int = 4096
    skip_layers: tuple[str, ...] = field(default_factory=_skipped_on_this_host)
    toolchain: tuple[Path, ...] = field(default_factory=toolchain_paths)
    """Found by the trusted side, since the confined side has another environment and working directory."""
    chooses_cores: bool = False
    """Whether its threads may move themselves to other cores."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder).absolute())
        object.__setattr__(self, "readable", tuple(Path(path).absolute() for path in self.readable))
        object.__setattr__(self, "toolchain", tuple(Path(path) for path in self.toolchain))
        object.__setattr__(self, "skip_layers", tuple(self.skip_layers))
        if unknown := [name for name in self.skip_layers if name not in LAYERS]:
            raise ValueError(f"{SKIP_VARIABLE}: no layer named {', '.join(unknown)}. Choose from {', '.join(LAYERS)}.")

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=os.fspath)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Policy":
        return cls(**json.loads(text))


_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg")


@dataclass(frozen=True)
class View:
    """The files that a policy grants, resolved once so that the mount, uid and Landlock layers agree."""

    folder: str
    readable: tuple[str, ...]
    """Real paths, none inside another."""
    devices: tuple[str, ...]
    links: dict[str, str]
    """The symbolic links that lead from the policy's paths to the real ones, with their targets."""
    gpu: bool

    @classmethod
    def of(cls, policy: Policy) -> "View":
        links: dict[str, str] = {}
        folder = _resolve(str(policy.folder), links)
        paths = {_resolve(str(path), links) for path in (*policy.toolchain, *policy.readable) if os.path.exists(path)}
        readable: list[str] = []
        for path in sorted(paths, key=lambda path: path.split("/")):
            if not within(path, [folder, *readable[-1:]]):
                readable.append(path)
        devices = [device for device in _DEVICES if os.path.exists(device)]
        if policy.gpu:
            devices += [device for pattern in _GPU_DEVICES for device in glob.glob(pattern)]
        return cls(folder, tuple(readable), tuple(devices), links, policy.gpu)


def _resolve(path: str, links: dict[str, str]) -> str:
    """Like realpath, but records each link on the way. The path exists, so the links form no loop."""
    real = "/"
    for part in filter(None, path.split("/")):
        step = os.path.normpath(os.path.join(real, part))
        if os.path.islink(step):
            links[step] = os.readlink(step)
            step = _resolve(os.path.join(real, links[step]), links)
        real = step
    return real
