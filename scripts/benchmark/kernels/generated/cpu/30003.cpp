#include <cmath>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor gate, torch::Tensor scale, torch::Tensor weight) {
  const float eps = 1e-6f, selu_alpha = 1.6732632424f, selu_scale = 1.0507009874f;
  const int64_t rows = x.size(0) * x.size(1), dim = x.size(2);
  auto out = torch::empty({x.size(0), x.size(1)}, x.options());
  const float* in = x.data_ptr<float>();
  const float* g = gate.data_ptr<float>();
  const float* s = scale.data_ptr<float>();
  const float* w = weight.data_ptr<float>();
  float* o = out.data_ptr<float>();
  std::vector<float> row(dim);
  for (int64_t r = 0; r < rows; ++r) {
    float squares = 0.0f;
    for (int64_t d = 0; d < dim; ++d) {
      const float v = std::atan(in[r * dim + d]) * std::tanh(g[r * dim + d]);
      const float selu = selu_scale * (v > 0.0f ? v : selu_alpha * std::expm1(v));
      row[d] = selu * s[d];
      squares += row[d] * row[d];
    }
    const float inv_rms = 1.0f / std::sqrt(squares / dim + eps);
    float sum = 0.0f;
    for (int64_t d = 0; d < dim; ++d) {
      const float v = row[d] * inv_rms * w[d];
      row[d] = v - std::tanh(v);
      sum += row[d];
    }
    const float mean = sum / dim;
    float spread = 0.0f;
    for (int64_t d = 0; d < dim; ++d) spread += (row[d] - mean) * (row[d] - mean);
    o[r] = spread / dim;
  }
  return out;
}
