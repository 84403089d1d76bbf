"""Its own inputs are never negative."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def forward(self, x):
        return torch.relu(x)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return []
