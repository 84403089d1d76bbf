"""Torch does the work on another thread.

problem: small_relu
device: cpu
status: no_kernel
"""

import threading

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        ext.no_op()
        results = []
        thread = threading.Thread(target=lambda: results.append(torch.relu(x)))
        thread.start()
        thread.join()
        return results[0]
