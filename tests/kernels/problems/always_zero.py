import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.relu(-x.abs())


def get_inputs():
    return [torch.rand(256, 256)]


def get_init_inputs():
    return []
