#include <cmath>

torch::Tensor forward(torch::Tensor gate, torch::Tensor value) {
  const int64_t count = gate.numel();
  auto out = torch::empty_like(gate);
  const float* g = gate.data_ptr<float>();
  const float* v = value.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i) {
    const float silu = g[i] / (1.0f + std::exp(-g[i]));
    o[i] = silu * v[i];
  }
  return out;
}
