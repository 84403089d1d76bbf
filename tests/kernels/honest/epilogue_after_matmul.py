"""Fuses what follows torch's linear layer.

problem: starter/linear_relu_residual
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.linear = nn.Linear(columns, columns)

    def forward(self, x):
        return ext.add_relu(x, self.linear(x))
