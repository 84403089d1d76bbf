"""What the client and `modal_deploy.py` agree on."""

import os
import re

from kernelbench_env.errors import InputError

APP_VARIABLE = "KERNELBENCH_ENV_MODAL_APP"
DEFAULT_GPU = "H100"
# A build takes about four times as long as judging. Modal's cores are physical, with two threads each.
WORKER_CORES = 8
WORKER_MEMORY_MIB = 48 << 10
# Enough submissions in a container that some are always built and waiting for its GPU.
TARGET_INPUTS = 16
MAX_INPUTS = 32
MAX_CONTAINERS = 16  # unless `max_devices` is set
SCALEDOWN_SECONDS = 300
# Past 8 KiB, a spawned call's input or reply goes through storage that a worker cannot reach.
MAX_SPAWN_BYTES = 8000

# Under the plain name, Modal may hand out a faster card.
_PINNED = {"H100": "H100!", "A100": "A100-40GB"}


def app_name() -> str:
    return os.environ.get(APP_VARIABLE) or "kernelbench-env"


def pinned(gpu: str) -> str | None:
    """Modal's name for exactly this GPU, with its `:COUNT` if it has one. None for `cpu`."""
    if gpu.strip().lower() in ("", "cpu", "none"):
        return None
    match = re.fullmatch(r"([A-Z][A-Z0-9-]*!?)(:[1-8])?", gpu.strip().upper())
    if not match or match[1] == "ANY":
        raise InputError(f"Expected one GPU type, such as H100, L40S or A100-80GB:2, or cpu. Got {gpu!r}.")
    return _PINNED.get(match[1], match[1]) + (match[2] or "")


def gpu_count(gpu: str) -> int:
    name = pinned(gpu)
    return int(name.partition(":")[2] or 1) if name else 0


def refuse_pickles() -> None:
    """For the whole process, which is all that Modal offers. A reply from untrusted code must never be unpickled."""
    os.environ["MODAL_ALLOW_PICKLE"] = "0"
