"""Is right but for one NaN.

problem: small_relu
device: cpu
status: wrong
feedback: [3, 5]
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        out = ext.rectify(x)
        out[3, 5] = float("nan")
        return out
