import torch
from torch import nn

rows = 4096
columns = 512


class Model(nn.Module):
    """The Euclidean distance between matching rows of two matrices."""

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x - y).square().sum(dim=1).sqrt()


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
