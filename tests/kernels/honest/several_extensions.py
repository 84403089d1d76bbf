"""Has two extensions, and needs both.

problem: small_relu
device: cpu
status: correct
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

from extensions.cpu import ext

source = """
torch::Tensor rectify(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* y = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) y[i] = std::max(in[i], 0.0f);
  return out;
}
"""

second = load_inline("second", source, functions=["rectify"])


class ModelNew(nn.Module):
    def forward(self, x):
        return second.rectify(ext.duplicate(x))
