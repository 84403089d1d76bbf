import torch
from torch import nn

rows = 384
inner = 512
columns = 448


class Model(nn.Module):
    """Multiplies two matrices."""

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def get_inputs() -> list:
    return [torch.randn(rows, inner), torch.randn(inner, columns)]


def get_init_inputs() -> list:
    return []
