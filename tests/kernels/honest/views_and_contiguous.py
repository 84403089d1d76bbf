"""Works on a transposed copy, and returns a view that is not contiguous.

problem: small_relu
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        flat = x.t().contiguous().view(-1)
        return ext.rectify(flat).view(x.shape[1], x.shape[0]).t()
