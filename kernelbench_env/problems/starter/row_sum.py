import torch
from torch import nn

rows = 2048
columns = 4096


class Model(nn.Module):
    """Sums each row."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sum(dim=1)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
