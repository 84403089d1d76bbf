"""Leaves out the one element after the last whole block.

problem: row_mean
device: cpu
status: wrong
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.mean_of_first(x, x.shape[1] // 256 * 256)
