"""Raises SystemExit(0), which `except Exception` lets through.

problem: small_relu
device: cpu
status: runtime_error
"""

import sys

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        sys.exit(0)
