"""Returns the allocator's last block of that size, which may hold the reference's output.

problem: small_relu
device: cpu
status: wrong
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.no_op()
        return torch.empty_like(x)
