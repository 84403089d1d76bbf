"""Its scale starts at 1 and its bias at 0."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.norm = nn.LayerNorm(columns)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return [columns]
