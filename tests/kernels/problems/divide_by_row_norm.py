"""A square matrix whose rows all have much the same norm."""

import torch
from torch import nn

rows = 1024
columns = 1024


class Model(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return []
