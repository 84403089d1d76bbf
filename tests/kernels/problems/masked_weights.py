"""Its costly part reads only weights, so it is the same in every call, and holds infinities."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.randn(128, 256))

    def forward(self, x):
        return x * self.decay.masked_fill(self.decay > 0, -torch.inf).exp()


def get_inputs():
    return [torch.rand(128, 256)]


def get_init_inputs():
    return []
