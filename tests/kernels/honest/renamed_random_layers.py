"""Makes the reference's layers under other names, and needs their weights and train mode.

problem: linear_batch_norm
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(columns, columns), nn.BatchNorm1d(columns))

    def forward(self, x):
        return ext.rectify(self.layers(x))
