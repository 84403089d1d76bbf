"""Rows so long that any large part has the mean of the whole."""

import torch
from torch import nn

rows = 16
columns = 16385


class Model(nn.Module):
    def forward(self, x):
        return x.mean(dim=1)


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return []
