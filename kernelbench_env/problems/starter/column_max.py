import torch
from torch import nn

rows = 512
columns = 8192


class Model(nn.Module):
    """The largest value of each column."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.amax(dim=0)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
