"""Aborts, as a failed C assertion does.

problem: small_relu
device: cpu
status: runtime_error
feedback: Abort
"""

import os

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        os.abort()
