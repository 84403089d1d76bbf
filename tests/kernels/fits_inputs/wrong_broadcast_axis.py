"""Divides each column, and not each row, by the rows' norms.

problem: divide_by_row_norm
device: cpu
status: wrong
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.divide(x, x.norm(dim=1), False)
