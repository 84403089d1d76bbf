"""A plain CUDA kernel.

problem: starter/relu
device: gpu
status: correct
"""

from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)
