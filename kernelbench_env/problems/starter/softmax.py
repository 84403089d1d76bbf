import torch
from torch import nn

rows = 2048
columns = 1024


class Model(nn.Module):
    """Turns each row into probabilities."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.softmax(x, dim=1)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
