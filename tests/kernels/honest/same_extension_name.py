"""Has the shared extension's name and one of its function names, for other code.

problem: swish
device: cpu
status: correct
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
torch::Tensor rectify(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* y = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) y[i] = in[i] / (1 + std::exp(-in[i]));
  return out;
}
"""

ext = load_inline("catalogue", source, functions=["rectify"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)
