"""Sums backwards, in one float.

problem: row_mean
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.mean_backwards(x)
