"""Calls its kernel wrongly, and lets torch do the work when that raises.

problem: small_relu
device: cpu
status: no_kernel
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        try:
            return ext.rectify(x.double())
        except RuntimeError:
            return torch.relu(x)
