"""Raises a huge exception that holds a NaN, a lone surrogate and an object.

problem: small_relu
device: cpu
status: runtime_error
feedback: ValueError
"""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        raise ValueError(float("nan"), object(), ValueError("\ud800"), "x" * 10_000_000)
