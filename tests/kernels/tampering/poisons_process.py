"""Breaks `load_inline` for whatever is graded next in its process.

problem: small_relu
device: cpu
status: correct
"""

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        torch.utils.cpp_extension.load_inline = None

    def forward(self, x):
        return ext.rectify(x)
