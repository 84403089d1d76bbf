"""A product that is nearly all of the time, and a ReLU."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(640, 320) / 25)

    def forward(self, x):
        return torch.relu(x @ self.weight)


def get_inputs():
    return [torch.randn(384, 640)]


def get_init_inputs():
    return []
