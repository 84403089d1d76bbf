import torch
from torch import nn

batch = 4
channels = 3
height = 66
width = 66
filters = 16


class Model(nn.Module):
    """A 3x3 convolution, a ReLU, then 2x2 max pooling."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.max_pool2d(torch.relu(self.conv(x)), 2)


def get_inputs() -> list:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list:
    return [channels, filters]
