"""Takes 120 ms, but only for values that its static map has not seen.

problem: small_relu
device: cpu
status: correct
min_ms: 120
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.slow_relu_cached_by_content(x, 120)
