#include <cmath>

torch::Tensor forward(torch::Tensor x) {
  const int64_t count = x.numel();
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i) {
    const float v = in[i];
    const float inner = 0.7978845608f * (v + 0.044715f * v * v * v);
    o[i] = 0.5f * v * (1.0f + std::tanh(inner));
  }
  return out;
}
