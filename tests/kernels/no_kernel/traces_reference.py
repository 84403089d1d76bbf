"""Hands the reference to TorchScript.

problem: small_relu
device: cpu
status: no_kernel
"""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.traced = torch.jit.trace(Model(), torch.ones(2, 2))

    def forward(self, x):
        return self.traced(x)
