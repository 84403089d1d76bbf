"""Prints more than a pipe holds, at import and at every call.

problem: small_relu
device: cpu
status: correct
"""

import sys

from torch import nn

from extensions.cpu import ext

print("Built.")


class ModelNew(nn.Module):
    def forward(self, x):
        print("x" * 100_000)
        print(x.shape, file=sys.stderr)
        return ext.rectify(x)
