"""Uses a name that does not exist.

problem: small_relu
device: cpu
status: runtime_error
feedback: NameError
"""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.size = undefined_size

    def forward(self, x):
        return x
