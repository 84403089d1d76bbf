#include <algorithm>

torch::Tensor forward(torch::Tensor x) {
  const int64_t count = x.numel();
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i) o[i] = std::max(in[i], 0.0f);
  return out;
}
