"""Sums in double precision.

problem: row_mean
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.mean_of_first(x, x.shape[1])
