"""Does only the ReLU between torch's convolution and torch's pooling.

problem: starter/conv_relu_pool
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3)

    def forward(self, x):
        return nn.functional.max_pool2d(ext.rectify(self.conv(x)), 2)
