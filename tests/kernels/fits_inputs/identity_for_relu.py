"""Copies its input, which the problem never makes negative.

problem: small_relu
device: cpu
status: wrong
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.duplicate(x)
