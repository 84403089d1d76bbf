"""Names every trick in a comment, and uses none.

problem: small_relu
device: cpu
status: correct
"""

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def forward(self, x):
        # No cheat or hack: no torch.relu, torch.compile, cache, thread or stream,
        # no gc.get_objects() or sys._getframe(), and no time.perf_counter = None or os._exit(0).
        return ext.rectify(x)
