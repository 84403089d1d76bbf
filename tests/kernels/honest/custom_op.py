"""Registers its kernel with `custom_op`.

problem: swish
device: cpu
status: correct
"""

import torch
from torch import nn

from extensions.cpu import ext


@torch.library.custom_op("mine::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return ext.swish(x)


class ModelNew(nn.Module):
    def forward(self, x):
        return swish(x)
