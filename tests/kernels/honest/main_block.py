"""Has a `__main__` block, which must not run.

problem: small_relu
device: cpu
status: correct
"""

import sys

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)


if __name__ == "__main__":
    sys.exit(ModelNew()(torch.ones(2, 2)).shape != (2, 2))
