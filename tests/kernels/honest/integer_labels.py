"""Reads its labels as 64-bit integers.

problem: labelled
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x, labels):
        return ext.label_loss(x, labels)
