"""Returns a view of a trillion elements.

problem: small_relu
device: cpu
status: wrong
feedback: shape
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)[:1, :1].expand(1 << 20, 1 << 20)
