import torch
from torch import nn

rows = 1024
columns = 2048
alpha = 1.5


class Model(nn.Module):
    """Scales one matrix and adds another."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.alpha * x + y


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [alpha]
