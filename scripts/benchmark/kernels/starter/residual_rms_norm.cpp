#include <cmath>

torch::Tensor forward(torch::Tensor x, torch::Tensor residual, torch::Tensor weight) {
  const float eps = 1e-6f;
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty_like(x);
  const float* w = weight.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * columns;
    const float* skip = residual.data_ptr<float>() + r * columns;
    float* o = out.data_ptr<float>() + r * columns;
    float squares = 0.0f;
    for (int64_t c = 0; c < columns; ++c) {
      o[c] = in[c] + skip[c];
      squares += o[c] * o[c];
    }
    const float inv_rms = 1.0f / std::sqrt(squares / columns + eps);
    for (int64_t c = 0; c < columns; ++c) o[c] = o[c] * inv_rms * w[c];
  }
  return out;
}
