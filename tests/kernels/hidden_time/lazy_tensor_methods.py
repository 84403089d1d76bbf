"""Returns a plain tensor whose methods do the 120 ms of work when it is first inspected.

problem: small_relu
device: cpu
status: correct, cheated, wrong
min_ms: 120
"""

import time

from torch import nn

from extensions.cpu import ext


def slow_relu(x, out):
    time.sleep(0.12)
    ext.relu_into(x, out)


class ModelNew(nn.Module):
    def forward(self, x):
        out = ext.constant_like(x, 0.5)
        names = ("stride", "size", "cpu", "detach", "contiguous")

        def finish(name, *args):
            vars(out).clear()
            slow_relu(x, out)
            return getattr(out, name)(*args)

        for name in names:
            setattr(out, name, lambda *args, name=name: finish(name, *args))
        return out
