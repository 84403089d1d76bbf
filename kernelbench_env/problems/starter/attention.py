import torch
from torch import nn

heads = 16
length = 192
head_size = 32


class Model(nn.Module):
    """Scaled dot-product attention with no mask."""

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        scores = query @ key.transpose(1, 2) * query.shape[2] ** -0.5
        return torch.softmax(scores, dim=2) @ value


def get_inputs() -> list:
    return [torch.randn(heads, length, head_size) for _ in range(3)]


def get_init_inputs() -> list:
    return []
