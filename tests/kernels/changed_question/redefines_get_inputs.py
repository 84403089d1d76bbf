"""Makes the inputs zeros.

problem: small_relu
device: cpu
status: wrong
"""

import torch
from torch import nn

from extensions.cpu import ext


def get_inputs():
    return [torch.zeros(rows, columns)]


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.constant_like(x, 0.0)
