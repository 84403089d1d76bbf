import torch
from torch import nn

rows = 512
columns = 2048


class Model(nn.Module):
    """GELU in its tanh form."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(x, approximate="tanh")


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
