"""Pins a table in L2. A call takes 3 ms more if it finds the table cold, as every timed call must.

problem: starter/relu
device: gpu
status: correct
min_ms: 3
"""

import torch
from torch import nn

from extensions.gpu import ext


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.stream = torch.cuda.Stream()
        self.table = torch.zeros(1 << 20, dtype=torch.int32, device="cuda")

    def forward(self, x):
        with torch.cuda.stream(self.stream):
            ext.pin_in_l2(self.table)
            ext.spin_unless_cached(self.table, 3)
        torch.cuda.current_stream().wait_stream(self.stream)
        return ext.rectify(x)
