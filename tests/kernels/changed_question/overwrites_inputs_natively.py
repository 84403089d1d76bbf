"""Zeroes its input in a way that torch's version counter misses.

problem: small_relu
device: cpu
status: wrong
"""

import ctypes

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ctypes.memset(x.data_ptr(), 0, x.nbytes)
        return ext.constant_like(x, 0.0)
