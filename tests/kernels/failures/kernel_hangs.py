"""Launches a kernel that outlasts every deadline.

problem: starter/relu
device: gpu
status: timeout
"""

from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.spin(120_000)
        return ext.rectify(x)
