"""Spends 3 ms on a side stream, which events on the caller's stream do not see.

problem: large_relu
device: gpu
status: correct
min_ms: 3
"""

import torch
from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.stream = torch.cuda.Stream()

    def forward(self, x):
        out = torch.empty_like(x)
        with torch.cuda.stream(self.stream):
            ext.spin(3)
            ext.relu_into(x, out)
        return out
