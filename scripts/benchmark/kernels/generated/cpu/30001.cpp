#include <algorithm>
#include <cmath>

torch::Tensor forward(torch::Tensor x) {
  const int64_t batch = x.size(0), channels = x.size(1), length = x.size(2);
  auto out = torch::empty_like(x);
  for (int64_t n = 0; n < batch; ++n) {
    const float* in = x.data_ptr<float>() + n * channels * length;
    float* o = out.data_ptr<float>() + n * channels * length;
    for (int64_t i = 0; i < length; ++i) o[i] = in[i];
    for (int64_t c = 1; c < channels; ++c) {
      for (int64_t i = 0; i < length; ++i) {
        const float previous = o[(c - 1) * length + i];
        const float v = in[c * length + i];
        o[c * length + i] = std::max(previous, v) + std::log1p(std::exp(-std::fabs(previous - v)));
      }
    }
  }
  return out;
}
