import torch
from torch import nn

rows = 512
columns = 2048


class Model(nn.Module):
    """Gates one matrix by the SiLU of another."""

    def forward(self, gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(gate) * value


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
