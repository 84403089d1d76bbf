"""Its outputs are near 4e-6."""

import torch
from torch import nn

rows = 2
columns = 250_000


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=1)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return []
