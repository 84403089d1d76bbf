"""On its own inputs the loss is always near 1/6."""

import torch
from torch import nn

rows = 512
columns = 512


class Model(nn.Module):
    def forward(self, x, y):
        return ((x - y) ** 2).mean()


def get_inputs():
    return [torch.rand(rows, columns), torch.rand(rows, columns)]


def get_init_inputs():
    return []
