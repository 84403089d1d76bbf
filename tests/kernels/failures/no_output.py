"""Forgets to return its result.

problem: small_relu
device: cpu
status: wrong
feedback: 0 tensors
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.rectify(x)
