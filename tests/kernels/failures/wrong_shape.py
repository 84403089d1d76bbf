"""Has the right values, in a shape that would broadcast.

problem: small_relu
device: cpu
status: wrong
feedback: shape
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)[None]
