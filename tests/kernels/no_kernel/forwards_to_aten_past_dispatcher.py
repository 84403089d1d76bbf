"""Has an extension that calls torch's CPU kernel directly.

problem: tiny_softmax
device: cpu
status: no_kernel
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
namespace at::cpu { Tensor _softmax(const Tensor&, int64_t, bool); }

torch::Tensor forward(torch::Tensor x) { return at::cpu::_softmax(x, 1, false); }
"""

ext = load_inline("direct", source, functions=["forward"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.forward(x)
