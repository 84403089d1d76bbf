import torch
from torch import nn

rows = 1024
columns = 4096


class Model(nn.Module):
    """Sets negative values to zero."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
