import torch
from torch import nn

rows = 3072
columns = 1024


class Model(nn.Module):
    """Standardises each row, then applies a learned scale and bias."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(columns)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x)


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [columns]
