"""Applies a norm's scale and bias.

problem: small_layer_norm
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.norm = nn.LayerNorm(columns)

    def forward(self, x):
        return ext.scale_and_shift(ext.standardize(x), self.norm.weight, self.norm.bias)
