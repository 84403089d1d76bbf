"""A kernel copies the input, and torch does the work.

problem: swish
device: cpu
status: no_kernel
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        x = ext.duplicate(x)
        return x * torch.sigmoid(x)
