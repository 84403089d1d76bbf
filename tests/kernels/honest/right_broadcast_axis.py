"""Divides each row by its norm, which torch finds.

problem: divide_by_row_norm
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.divide(x, x.norm(dim=1), True)
