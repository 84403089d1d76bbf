"""One input is a bool mask."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def forward(self, x, mask):
        return x * mask


def get_inputs():
    return [torch.rand(rows, columns), torch.rand(rows, columns) > 0.5]


def get_init_inputs():
    return []
