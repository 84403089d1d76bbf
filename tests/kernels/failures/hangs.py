"""Never returns, and ignores a polite request to stop.

problem: small_relu
device: cpu
status: timeout
"""

import signal
import time

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            time.sleep(1)
