"""Reads its mask as bools.

problem: masked
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x, mask):
        return ext.keep_where(x, mask)
