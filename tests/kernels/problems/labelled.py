"""One input holds integer labels."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(x, labels, reduction="none")


def get_inputs():
    return [torch.rand(rows, columns), torch.randint(columns, (rows,))]


def get_init_inputs():
    return []
