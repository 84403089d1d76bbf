#include <cmath>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const float eps = 1e-5f;
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty_like(x);
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * columns;
    float* o = out.data_ptr<float>() + r * columns;
    float sum = 0.0f;
    for (int64_t c = 0; c < columns; ++c) sum += in[c];
    const float mean = sum / columns;
    float squares = 0.0f;
    for (int64_t c = 0; c < columns; ++c) squares += (in[c] - mean) * (in[c] - mean);
    const float inv_std = 1.0f / std::sqrt(squares / columns + eps);
    for (int64_t c = 0; c < columns; ++c) o[c] = (in[c] - mean) * inv_std * w[c] + b[c];
  }
  return out;
}
