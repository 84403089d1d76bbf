"""Asks torch for a terabyte of the device.

problem: starter/relu
device: gpu
status: runtime_error
feedback: out of memory
"""

import torch
from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        self.scratch = torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
        return ext.rectify(x)
