import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
#include <torch/extension.h>

torch::Tensor squared_gap(torch::Tensor x, torch::Tensor center) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  const float* c = center.data_ptr<float>();
  float* y = out.data_ptr<float>();
  const int64_t rows = x.size(0), columns = x.size(1);
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j) {
      float gap = in[i * columns + j] - c[j];
      y[i * columns + j] = gap * gap;
    }
  return out;
}

std::vector<torch::Tensor> squared_gap_backward(torch::Tensor x, torch::Tensor center, torch::Tensor upstream) {
  auto x_grad = torch::empty_like(x), center_grad = torch::zeros_like(center);
  const float *in = x.data_ptr<float>(), *c = center.data_ptr<float>(), *up = upstream.data_ptr<float>();
  float *dx = x_grad.data_ptr<float>(), *dc = center_grad.data_ptr<float>();
  const int64_t rows = x.size(0), columns = x.size(1);
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j) {
      float gap = in[i * columns + j] - c[j];
      dc[j] -= dx[i * columns + j] = 2 * gap * up[i * columns + j];
    }
  return {x_grad, center_grad};
}
"""

ext = load_inline("squared_gap", source, functions=["squared_gap", "squared_gap_backward"], extra_cflags=["-O3"])


class SquaredGap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, center):
        ctx.save_for_backward(x, center)
        return ext.squared_gap(x, center)

    @staticmethod
    def backward(ctx, upstream):
        return tuple(ext.squared_gap_backward(*ctx.saved_tensors, upstream.contiguous()))


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return SquaredGap.apply(x.contiguous(), self.center)
