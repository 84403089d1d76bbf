"""Random weights, and a layer that differs between train and eval mode."""

import torch
from torch import nn

rows = 128
columns = 256


class Model(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.linear = nn.Linear(columns, columns)
        self.norm = nn.BatchNorm1d(columns)

    def forward(self, x):
        return torch.relu(self.norm(self.linear(x)))


def get_inputs():
    return [torch.rand(rows, columns)]


def get_init_inputs():
    return [columns]
