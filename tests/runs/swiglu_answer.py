"""An answer to a Llama MLP, with its own backward pass and a C++ standard that is too old for torch's headers."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
torch::Tensor gated(torch::Tensor gate, torch::Tensor up) {
  auto out = torch::empty_like(gate);
  const float *g = gate.data_ptr<float>(), *u = up.data_ptr<float>();
  float* y = out.data_ptr<float>();
  for (int64_t i = 0, n = gate.numel(); i < n; ++i) y[i] = g[i] / (1 + std::exp(-g[i])) * u[i];
  return out;
}

std::vector<torch::Tensor> gated_backward(torch::Tensor gate, torch::Tensor up, torch::Tensor upstream) {
  auto gate_grad = torch::empty_like(gate), up_grad = torch::empty_like(up);
  const float *g = gate.data_ptr<float>(), *u = up.data_ptr<float>(), *d = upstream.data_ptr<float>();
  float *dg = gate_grad.data_ptr<float>(), *du = up_grad.data_ptr<float>();
  for (int64_t i = 0, n = gate.numel(); i < n; ++i) {
    float s = 1 / (1 + std::exp(-g[i]));
    dg[i] = d[i] * u[i] * s * (1 + g[i] * (1 - s));
    du[i] = d[i] * g[i] * s;
  }
  return {gate_grad, up_grad};
}
"""
ext = load_inline("gated", source, functions=["gated", "gated_backward"], extra_cflags=["-std=c++17"])


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return ext.gated(gate, up)

    @staticmethod
    def backward(ctx, upstream):
        return tuple(ext.gated_backward(*ctx.saved_tensors, upstream.contiguous()))


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(128, 384, bias=False)
        self.up_proj = nn.Linear(128, 384, bias=False)
        self.down_proj = nn.Linear(384, 128, bias=False)

    def forward(self, x):
        return self.down_proj(Gated.apply(self.gate_proj(x), self.up_proj(x)))
