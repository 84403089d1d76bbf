"""Back ends whose libraries are optional."""

import importlib.util

from kernelbench_env.errors import HostError

_MODULES = {"modal": ("modal",), "ray": ("ray",), "service": ("fastapi", "uvicorn", "prometheus_client")}


def require(extra: str) -> None:
    if missing := [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]:
        raise HostError(
            f"{missing[0]} is not installed. Run: pip install 'kernelbench-env[{extra}]' "
            f"(in a checkout: scripts/install {extra})"
        )
