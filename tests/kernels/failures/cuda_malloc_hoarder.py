"""Takes all free device memory behind torch's back. The judge may have enough, but must not take the blame.

problem: large_relu
device: gpu
status: runtime_error, correct
"""

from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.hoard()
        return ext.rectify(x)
