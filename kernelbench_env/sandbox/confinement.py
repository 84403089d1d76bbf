"""`kernelbench_env.confinement`, by its first name."""

from kernelbench_env.confinement import *  # noqa: F403
from kernelbench_env.confinement import __all__ as __all__
