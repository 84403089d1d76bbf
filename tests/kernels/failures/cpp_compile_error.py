"""A compile error whose text has "lock" in it, which is not a lock-file error.

problem: small_relu
device: cpu
status: compile_error
feedback: blockIdx
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
torch::Tensor rectify(torch::Tensor x) { return x[blockIdx_x]; }
"""

ext = load_inline("broken", source, functions=["rectify"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)
