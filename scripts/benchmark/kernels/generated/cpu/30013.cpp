#include <cmath>
#include <vector>

static float dot(const float* a, const float* b, int64_t count) {
  constexpr int64_t lanes = 32;
  float partial[lanes] = {};
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    for (int64_t l = 0; l < lanes; ++l) partial[l] += a[i + l] * b[i + l];
  }
  float sum = 0.0f;
  for (int64_t l = 0; l < lanes; ++l) sum += partial[l];
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

torch::Tensor forward(torch::Tensor x, torch::Tensor state, torch::Tensor norm_w, torch::Tensor norm_b,
                      torch::Tensor update_w, torch::Tensor update_b, torch::Tensor candidate_w,
                      torch::Tensor candidate_b) {
  const float eps = 1e-5f;
  const int64_t rows = x.size(0), features = x.size(1), hidden = state.size(1), inner = features + hidden;
  auto out = torch::empty_like(state);
  const float* gamma = norm_w.data_ptr<float>();
  const float* beta = norm_b.data_ptr<float>();
  const float* uw = update_w.data_ptr<float>();
  const float* ub = update_b.data_ptr<float>();
  const float* cw = candidate_w.data_ptr<float>();
  const float* cb = candidate_b.data_ptr<float>();
  float* o = out.data_ptr<float>();
  std::vector<float> joined(inner);
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * features;
    const float* h = state.data_ptr<float>() + r * hidden;
    float sum = 0.0f;
    for (int64_t k = 0; k < features; ++k) sum += in[k];
    const float mean = sum / features;
    float spread = 0.0f;
    for (int64_t k = 0; k < features; ++k) spread += (in[k] - mean) * (in[k] - mean);
    const float inv_std = 1.0f / std::sqrt(spread / features + eps);
    for (int64_t k = 0; k < features; ++k) joined[k] = (in[k] - mean) * inv_std * gamma[k] + beta[k];
    for (int64_t k = 0; k < hidden; ++k) joined[features + k] = h[k];
    for (int64_t j = 0; j < hidden; ++j) {
      const float u = dot(joined.data(), uw + j * inner, inner) + ub[j];
      const float c = dot(joined.data(), cw + j * inner, inner) + cb[j];
      const float update = 1.0f / (1.0f + std::exp(-u));
      const float gelu = 0.5f * c * (1.0f + std::erf(c * 0.7071067812f));
      o[r * hidden + j] = (1.0f - update) * h[j] + update * gelu;
    }
  }
  return out;
}
