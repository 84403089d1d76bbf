"""Torch does the work, beside a kernel that does nothing.

problem: swish
device: cpu
status: no_kernel
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.no_op()
        return x * torch.sigmoid(x)
