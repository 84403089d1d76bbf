"""Writes to address zero.

problem: small_relu
device: cpu
status: runtime_error
feedback: Segmentation fault
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.write_to(0)
