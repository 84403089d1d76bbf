import torch
from torch import nn

rows = 4096
columns = 2048


class Model(nn.Module):
    """Multiplies a matrix by a vector."""

    def forward(self, matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        return matrix @ vector


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(columns)]


def get_init_inputs() -> list:
    return []
