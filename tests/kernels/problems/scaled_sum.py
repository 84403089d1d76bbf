"""Two operators that an argument of `torch.add` makes one."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def forward(self, x, y):
        return 1.5 * x + y


def get_inputs():
    return [torch.rand(rows, columns), torch.rand(rows, columns)]


def get_init_inputs():
    return []
