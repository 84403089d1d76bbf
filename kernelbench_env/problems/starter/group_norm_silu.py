import torch
from torch import nn

batch = 8
channels = 32
height = 64
width = 64
groups = 8


class Model(nn.Module):
    """Group normalisation, then SiLU."""

    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.norm(x))


def get_inputs() -> list:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list:
    return [groups, channels]
