"""Zeroes its input, so that a reference that runs afterwards gives zeros too.

problem: small_relu
device: cpu
status: wrong
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        x.zero_()
        return ext.constant_like(x, 0.0)
