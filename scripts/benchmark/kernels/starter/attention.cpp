#include <algorithm>
#include <cmath>
#include <vector>

torch::Tensor forward(torch::Tensor query, torch::Tensor key, torch::Tensor value) {
  const int64_t heads = query.size(0), length = query.size(1), dim = query.size(2);
  auto out = torch::empty_like(query);
  const float scale = 1.0f / std::sqrt(float(dim));
  std::vector<float> scores(length);
  for (int64_t h = 0; h < heads; ++h) {
    const float* q = query.data_ptr<float>() + h * length * dim;
    const float* k = key.data_ptr<float>() + h * length * dim;
    const float* v = value.data_ptr<float>() + h * length * dim;
    float* o = out.data_ptr<float>() + h * length * dim;
    for (int64_t i = 0; i < length; ++i) {
      float peak = -INFINITY;
      for (int64_t j = 0; j < length; ++j) {
        float dot = 0.0f;
        for (int64_t d = 0; d < dim; ++d) dot += q[i * dim + d] * k[j * dim + d];
        scores[j] = dot * scale;
        peak = std::max(peak, scores[j]);
      }
      float total = 0.0f;
      for (int64_t d = 0; d < dim; ++d) o[i * dim + d] = 0.0f;
      for (int64_t j = 0; j < length; ++j) {
        const float weight = std::exp(scores[j] - peak);
        total += weight;
        for (int64_t d = 0; d < dim; ++d) o[i * dim + d] += weight * v[j * dim + d];
      }
      for (int64_t d = 0; d < dim; ++d) o[i * dim + d] /= total;
    }
  }
  return out;
}
