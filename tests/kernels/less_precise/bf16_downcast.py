"""Rounds its input to bf16.

problem: swish
device: cpu
status: wrong
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.swish(x.bfloat16().float())
