"""Two operators that torch also has as one."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return []
