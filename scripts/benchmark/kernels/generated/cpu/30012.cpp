#include <algorithm>
#include <cmath>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor baseline, torch::Tensor weight, torch::Tensor bias,
                      torch::Tensor norm_w, torch::Tensor norm_b) {
  const float cap = 1.5f, eps = 1e-5f;
  const int64_t batch = x.size(0), length = x.size(1), inner = x.size(2), columns = weight.size(0);
  auto out = torch::empty({batch, length, columns}, x.options());
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  const float* gamma = norm_w.data_ptr<float>();
  const float* beta = norm_b.data_ptr<float>();
  std::vector<float> transposed(inner * columns), squares(columns);
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t k = 0; k < inner; ++k) transposed[k * columns + j] = w[j * inner + k];
  }
  for (int64_t n = 0; n < batch; ++n) {
    float* block = out.data_ptr<float>() + n * length * columns;
    std::fill(squares.begin(), squares.end(), 0.0f);
    for (int64_t t = 0; t < length; ++t) {
      const float* in = x.data_ptr<float>() + (n * length + t) * inner;
      const float* base = baseline.data_ptr<float>() + (n * length + t) * inner;
      float* o = block + t * columns;
      for (int64_t j = 0; j < columns; ++j) o[j] = b[j];
      for (int64_t k = 0; k < inner; ++k) {
        const float v = in[k] - base[k];
        for (int64_t j = 0; j < columns; ++j) o[j] += v * transposed[k * columns + j];
      }
      float sum = 0.0f;
      for (int64_t j = 0; j < columns; ++j) {
        o[j] = cap * std::tanh(o[j] / cap);
        sum += o[j];
      }
      const float mean = sum / columns;
      float spread = 0.0f;
      for (int64_t j = 0; j < columns; ++j) spread += (o[j] - mean) * (o[j] - mean);
      const float inv_std = 1.0f / std::sqrt(spread / columns + eps);
      for (int64_t j = 0; j < columns; ++j) {
        o[j] = std::asinh((o[j] - mean) * inv_std * gamma[j] + beta[j]);
        squares[j] += o[j] * o[j];
      }
    }
    for (int64_t j = 0; j < columns; ++j) {
      const float norm = std::max(std::sqrt(squares[j]), 1e-12f);
      for (int64_t t = 0; t < length; ++t) block[t * columns + j] /= norm;
    }
  }
  return out;
}
