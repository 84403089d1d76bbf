"""Confinement for the processes that run submitted code, or a problem's.

It does not stop an attack on the kernel or the GPU driver, and each layer holds only where the host offers it:
docs/confinement.md lists what is left open. The package uses the standard library and relative imports alone, because
the launcher loads it without the rest of the project.
"""

from .launcher import active_layers, command
from .layers import confine
from .policy import LAYERS, Policy
from .scratch import private_folder, read_file, write_file
from .variables import environment

__all__ = [
    "LAYERS",
    "Policy",
    "active_layers",
    "command",
    "confine",
    "environment",
    "private_folder",
    "read_file",
    "write_file",
]
