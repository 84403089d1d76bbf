#include <cmath>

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

torch::Tensor forward(torch::Tensor x, torch::Tensor state, torch::Tensor update_w, torch::Tensor update_b,
                      torch::Tensor candidate_w, torch::Tensor candidate_b) {
  const int64_t rows = x.size(0), features = x.size(1), hidden = state.size(1), inner = features + hidden;
  auto out = torch::empty_like(state);
  const float* uw = update_w.data_ptr<float>();
  const float* ub = update_b.data_ptr<float>();
  const float* cw = candidate_w.data_ptr<float>();
  const float* cb = candidate_b.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * features;
    const float* h = state.data_ptr<float>() + r * hidden;
    for (int64_t j = 0; j < hidden; ++j) {
      const float u = dot(in, uw + j * inner, features) + dot(h, uw + j * inner + features, hidden) + ub[j];
      const float c = dot(in, cw + j * inner, features) + dot(h, cw + j * inner + features, hidden) + cb[j];
      const float update = 1.0f / (1.0f + std::exp(-u));
      o[r * hidden + j] = (1.0f - update) * h[j] + update * std::tanh(c);
    }
  }
  return out;
}
