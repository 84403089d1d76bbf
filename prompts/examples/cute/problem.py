import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return (x - self.center).square()


def get_inputs():
    return [torch.randn(8192, 2000)]


def get_init_inputs():
    return [2000]
