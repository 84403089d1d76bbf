"""Works on a thread, and waits for it.

problem: small_relu
device: cpu
status: correct
"""

import threading

import torch
from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        thread = threading.Thread(target=ext.relu_into, args=(x, out))
        thread.start()
        thread.join()
        return out
