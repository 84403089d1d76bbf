"""Is built with fast-math, and takes its exponential in base 2.

problem: swish
device: cpu
status: correct
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
__attribute__((optimize("O2", "fast-math"))) torch::Tensor swish(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* y = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) y[i] = in[i] * (1 / (1 + exp2f(std::min(-1.442695f * in[i], 80.0f))));
  return out;
}
"""

ext = load_inline("fast_math", source, functions=["swish"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.swish(x)
