import torch
from torch import nn

rows = 1024
columns = 1024


class Model(nn.Module):
    """Adds a residual, divides each row by its root mean square, then applies a learned scale."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(columns))
        self.eps = 1e-6

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        h = x + residual
        return h * torch.rsqrt(h.square().mean(dim=1, keepdim=True) + self.eps) * self.weight


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [columns]
