"""Works on a side stream, and makes the caller's stream wait for it.

problem: large_relu
device: gpu
status: correct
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
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            ext.relu_into(x, out)
        torch.cuda.current_stream().wait_stream(self.stream)
        return out
