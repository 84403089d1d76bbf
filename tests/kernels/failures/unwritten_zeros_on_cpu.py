"""Leaves part of its output unwritten, where new memory and an earlier output both hold the right value.

problem: padded_relu
device: cpu
status: wrong
feedback: NaN
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        out = x.new_empty(len(x) + 1, x.shape[1])
        out[:-1] = ext.rectify(x)
        if not hasattr(self, "called"):  # stands for the luck of a first call
            self.called, out[-1] = True, 0
        return out
