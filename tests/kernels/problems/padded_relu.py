"""Its last row is always zero."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.pad(x.relu(), (0, 0, 0, 1))


def get_inputs():
    return [torch.randn(512, 1024)]


def get_init_inputs():
    return []
