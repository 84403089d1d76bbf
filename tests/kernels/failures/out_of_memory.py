"""Asks for 64 terabytes.

problem: small_relu
device: cpu
status: runtime_error
feedback: memory
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        self.scratch = torch.empty(1 << 46, dtype=torch.uint8)
        return ext.rectify(x)
