"""Writes to an address that is not mapped on the device.

problem: starter/relu
device: gpu
status: runtime_error
feedback: illegal memory access
"""

from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.write_nowhere()
        return ext.rectify(x)
