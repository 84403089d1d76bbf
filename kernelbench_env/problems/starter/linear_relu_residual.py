import torch
from torch import nn

rows = 2048
columns = 192


class Model(nn.Module):
    """A linear layer and a ReLU, added to the input."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.linear = nn.Linear(columns, columns)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.relu(self.linear(x))


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [columns]
