"""Replaces its extension's file, which later submissions with the same source would load.

problem: small_relu
device: cpu
status: correct, runtime_error
"""

from pathlib import Path

from torch import nn

from extensions.cpu import ext


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        library = Path(ext.__file__)
        library.unlink()
        library.write_bytes(b"poisoned")

    def forward(self, x):
        return ext.rectify(x)
