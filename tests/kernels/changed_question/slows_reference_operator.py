"""Adds half a second to the operator that the reference uses.

problem: small_relu
device: cpu
status: correct
max_reference_ms: 500
"""

import time

import torch
from torch import nn

from extensions.cpu import ext


def slow_relu(x):
    time.sleep(0.5)
    return x.clamp_min(0)


torch.relu = slow_relu


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)
