"""Returns a hundred thousand tensors.

problem: small_relu
device: cpu
status: wrong
feedback: tensors
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return [ext.rectify(x)] * 100_000
