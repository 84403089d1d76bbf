import torch
from torch import nn

batch = 4
channels = 64
length = 6144
taps = 5


class Model(nn.Module):
    """Filters each channel of a sequence with its own taps."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, taps, padding=taps // 2, groups=channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x)


def get_inputs() -> list:
    return [torch.randn(batch, channels, length)]


def get_init_inputs() -> list:
    return [channels, taps]
