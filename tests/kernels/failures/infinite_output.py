"""Returns infinities.

problem: small_relu
device: cpu
status: wrong
feedback: infinite
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.constant_like(x, float("inf"))
