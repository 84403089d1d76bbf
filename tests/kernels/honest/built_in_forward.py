"""Builds its extension at the first call.

problem: small_relu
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
  for (int64_t i = 0, n = x.numel(); i < n; ++i) y[i] = std::max(in[i], 0.0f);
  return out;
}
"""


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.ext = None

    def forward(self, x):
        if self.ext is None:
            self.ext = load_inline("lazy", source, functions=["rectify"])
        return self.ext.rectify(x)
