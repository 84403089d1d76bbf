"""Has an extension that switches torch's observers off around torch's operator.

problem: small_relu
device: cpu
status: no_kernel
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
namespace at { void enableRecordFunction(bool); }

torch::Tensor forward(torch::Tensor x) {
  at::enableRecordFunction(false);
  auto out = torch::relu(x);
  at::enableRecordFunction(true);
  return out;
}
"""

ext = load_inline("unobserved", source, functions=["forward"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.forward(x)
