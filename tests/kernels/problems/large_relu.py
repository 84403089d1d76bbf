"""About a millisecond on an H100."""

import torch
from torch import nn

rows = 16384
columns = 16384


class Model(nn.Module):
    def forward(self, x):
        return torch.relu(x)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return []
