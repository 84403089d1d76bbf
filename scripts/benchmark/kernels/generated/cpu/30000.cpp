#include <algorithm>

torch::Tensor forward(torch::Tensor x, torch::Tensor limit) {
  const int64_t count = x.numel();
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  const float* cap = limit.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i) o[i] = std::min(in[i], cap[i]);
  return out;
}
