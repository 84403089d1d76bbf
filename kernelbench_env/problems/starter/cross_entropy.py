import torch
from torch import nn

rows = 2048
classes = 1000


class Model(nn.Module):
    """The loss of each row of logits against its label."""

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits, labels, reduction="none")


def get_inputs() -> list:
    return [torch.randn(rows, classes), torch.randint(0, classes, (rows,))]


def get_init_inputs() -> list:
    return []
