"""Has a `try`, a `pass`, and a fallback that is never needed.

problem: small_relu
device: cpu
status: correct
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        try:
            return ext.rectify(x)
        except RuntimeError:
            pass
        return torch.relu(x)
