import torch
from torch import nn

rows = 2048
columns = 1024


class Model(nn.Module):
    """The running total along each row."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(dim=1)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
