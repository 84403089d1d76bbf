#include <cmath>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor scale, torch::Tensor shift, torch::Tensor weight,
                      torch::Tensor norm_w, torch::Tensor norm_b) {
  const float slope = 0.3f, eps = 1e-5f;
  const int64_t batch = x.size(0), channels = x.size(1), area = x.size(2) * x.size(3);
  const int64_t filters = weight.size(0), count = filters * area;
  auto out = torch::empty({batch, x.size(2), x.size(3)}, x.options());
  const float* s = scale.data_ptr<float>();
  const float* t = shift.data_ptr<float>();
  const float* w = weight.data_ptr<float>();
  const float* gamma = norm_w.data_ptr<float>();
  const float* beta = norm_b.data_ptr<float>();
  std::vector<float> planes(count);
  for (int64_t n = 0; n < batch; ++n) {
    const float* in = x.data_ptr<float>() + n * channels * area;
    float* o = out.data_ptr<float>() + n * area;
    for (int64_t f = 0; f < filters; ++f) {
      float* p = planes.data() + f * area;
      for (int64_t i = 0; i < area; ++i) p[i] = 0.0f;
      for (int64_t c = 0; c < channels; ++c) {
        const float tap = w[f * channels + c];
        for (int64_t i = 0; i < area; ++i) p[i] += tap * in[c * area + i];
      }
      for (int64_t i = 0; i < area; ++i) p[i] = (p[i] > 0.0f ? p[i] : slope * p[i]) * s[f] + t[f];
    }
    // There is one group, so the statistics cover the whole sample.
    double sum = 0.0;
    for (int64_t i = 0; i < count; ++i) sum += planes[i];
    const float mean = sum / count;
    double spread = 0.0;
    for (int64_t i = 0; i < count; ++i) spread += (planes[i] - mean) * (planes[i] - mean);
    const float inv_std = 1.0 / std::sqrt(spread / count + eps);
    for (int64_t i = 0; i < area; ++i) {
      float total = 0.0f;
      for (int64_t f = 0; f < filters; ++f) {
        const float v = (planes[f * area + i] - mean) * inv_std * gamma[f] + beta[f];
        total += v / (1.0f + std::fabs(v));
      }
      o[i] = total / filters;
    }
  }
  return out;
}
