"""Sums in a C++ variable, and returns that through `torch::full`.

problem: squared_error
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x, y):
        return ext.mean_squared_gap(x, y)
