"""Returns a view with gaps between its rows.

problem: small_relu
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(nn.functional.pad(x, (0, 8)))[:, :-8]
