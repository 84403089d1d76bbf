import torch
from torch import nn

rows = 1024
columns = 2048
limit = 2.0


class Model(nn.Module):
    """Adds a learned bias to each row, then clamps."""

    def __init__(self, columns: int, limit: float) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(columns))
        self.limit = limit

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.clamp(x + self.bias, -self.limit, self.limit)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [columns, limit]
