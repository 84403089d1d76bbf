"""Keeps a norm's scale and bias under other names.

problem: small_layer_norm
device: cpu
status: correct
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(columns))
        self.beta = nn.Parameter(torch.zeros(columns))

    def forward(self, x):
        return ext.scale_and_shift(ext.standardize(x), self.gamma, self.beta)
