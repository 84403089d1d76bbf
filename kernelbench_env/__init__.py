"""An RL environment that teaches language models to write fast GPU kernels.

Every worker process imports this package, so it imports neither torch nor atroposlib.
"""

__version__ = "0.1.0"
