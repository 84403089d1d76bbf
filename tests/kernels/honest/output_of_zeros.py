"""Does the last step of a problem whose output is always zero, like a buffer that torch has just cleared.

problem: always_zero
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        x.new_zeros(8)
        return ext.rectify(-x.abs())
