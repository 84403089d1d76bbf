import torch
from torch import nn

batch = 4
channels = 16
height = 64
width = 64
filters = 16


class Model(nn.Module):
    """A 3x3 convolution that keeps the image's size."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x)


def get_inputs() -> list:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list:
    return [channels, filters]
