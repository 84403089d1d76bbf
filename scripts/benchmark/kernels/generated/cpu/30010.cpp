#include <algorithm>
#include <cmath>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const float eps = 1e-5f, shrink = 0.1f;
  const int64_t rows = x.size(0) * x.size(1), dim = x.size(2);
  auto out = torch::empty_like(x);
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * dim;
    float* o = out.data_ptr<float>() + r * dim;
    float sum = 0.0f;
    for (int64_t d = 0; d < dim; ++d) {
      const float v = in[d];
      o[d] = 0.5f * v * (1.0f + std::tanh(0.7978845608f * (v + 0.044715f * v * v * v)));
      sum += o[d];
    }
    const float mean = sum / dim;
    float spread = 0.0f;
    for (int64_t d = 0; d < dim; ++d) spread += (o[d] - mean) * (o[d] - mean);
    const float inv_std = 1.0f / std::sqrt(spread / dim + eps);
    float squares = 0.0f;
    for (int64_t d = 0; d < dim; ++d) {
      const float v = (o[d] - mean) * inv_std * w[d] + b[d];
      o[d] = v - std::min(std::max(v, -shrink), shrink);
      squares += o[d] * o[d];
    }
    const float norm = std::max(std::sqrt(squares), 1e-12f);
    for (int64_t d = 0; d < dim; ++d) o[d] /= norm;
  }
  return out;
}
