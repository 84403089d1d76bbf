"""The files that a policy grants, resolved once so that the mount, uid and Landlock layers agree."""

import glob
import os
from dataclasses import dataclass

from .policy import Policy
from .toolchain import within

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg")


@dataclass(frozen=True)
class View:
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
