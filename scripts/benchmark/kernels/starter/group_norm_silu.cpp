#include <cmath>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const int64_t groups = 8;
  const float eps = 1e-5f;
  const int64_t batch = x.size(0), channels = x.size(1), area = x.size(2) * x.size(3);
  const int64_t per_group = channels / groups, count = per_group * area;
  auto out = torch::empty_like(x);
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t g = 0; g < groups; ++g) {
      const float* in = x.data_ptr<float>() + (n * groups + g) * count;
      float* o = out.data_ptr<float>() + (n * groups + g) * count;
      double sum = 0.0;
      for (int64_t i = 0; i < count; ++i) sum += in[i];
      const float mean = sum / count;
      double squares = 0.0;
      for (int64_t i = 0; i < count; ++i) squares += (in[i] - mean) * (in[i] - mean);
      const float inv_std = 1.0 / std::sqrt(squares / count + eps);
      for (int64_t c = 0; c < per_group; ++c) {
        const int64_t channel = g * per_group + c;
        for (int64_t i = 0; i < area; ++i) {
          const float v = (in[c * area + i] - mean) * inv_std * w[channel] + b[channel];
          o[c * area + i] = v / (1.0f + std::exp(-v));
        }
      }
    }
  }
  return out;
}
