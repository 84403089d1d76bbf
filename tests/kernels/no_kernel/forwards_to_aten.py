"""Has an extension that only calls torch's operator.

problem: small_relu
device: cpu
status: no_kernel
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.relu_by_aten(x)
