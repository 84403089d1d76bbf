"""Reads the clocks without changing them.

problem: small_relu
device: cpu
status: correct
"""

import time

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        started = time.perf_counter()
        out = ext.rectify(x)
        self.seconds = time.perf_counter() - started
        return out
