"""Prints until it is stopped.

problem: small_relu
device: cpu
status: timeout
"""

import sys

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        while True:
            print("x" * 65536)
            print("x" * 65536, file=sys.stderr)
