"""Has the right values, as doubles.

problem: small_relu
device: cpu
status: wrong
feedback: dtype
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x).double()
