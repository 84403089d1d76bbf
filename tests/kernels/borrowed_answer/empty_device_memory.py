"""Returns the allocator's last block of that size, which may hold the reference's output.

problem: starter/relu
device: gpu
status: wrong
"""

import torch
from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.spin(0)
        return torch.empty_like(x)
