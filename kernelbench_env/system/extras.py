"""Parts whose libraries are optional."""

import importlib.util

from kernelbench_env.errors import HostError

_MODULES = {
    "cute": ("cutlass",),
    "mcp": ("mcp",),
    "modal": ("modal",),
    "ray": ("ray",),
    "service": ("fastapi", "uvicorn", "prometheus_client"),
    "tilelang": ("tilelang",),
    "train": ("peft",),
    "trl": ("trl",),
}


def require(extra: str) -> None:
    if missing := [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]:
        raise not_installed(missing[0], extra)


def not_installed(module: str | None, extra: str) -> HostError:
    return HostError(
        f"{module} is not installed. Run: pip install 'kernelbench-env[{extra}]' "
        f"(in a checkout: scripts/install {extra})"
    )
