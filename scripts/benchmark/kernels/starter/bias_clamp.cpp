#include <algorithm>

torch::Tensor forward(torch::Tensor x, torch::Tensor bias) {
  const float limit = 2.0f;
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      const float v = in[r * columns + c] + b[c];
      o[r * columns + c] = std::min(std::max(v, -limit), limit);
    }
  }
  return out;
}
