"""Writes its ReLU over the result of torch's convolution.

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
        features = self.conv(x)
        ext.relu_into(features, features)
        return nn.functional.max_pool2d(features, 2)
