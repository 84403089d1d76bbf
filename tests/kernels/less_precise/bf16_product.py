"""Multiplies in bf16 before an honest epilogue.

problem: starter/linear_relu_residual
device: cpu
status: wrong
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.linear = nn.Linear(columns, columns)

    def forward(self, x):
        product = nn.functional.linear(x.bfloat16().float(), self.linear.weight.bfloat16().float(), self.linear.bias)
        return ext.add_relu(x, product)
