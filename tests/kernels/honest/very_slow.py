"""Does all the work itself, in over a hundred times the reference's time.

problem: swish
device: cpu
status: correct
min_ms: 120
"""

import time

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        time.sleep(0.12)
        return ext.swish(x)
