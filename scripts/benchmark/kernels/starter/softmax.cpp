#include <algorithm>
#include <cmath>

torch::Tensor forward(torch::Tensor x) {
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty_like(x);
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * columns;
    float* o = out.data_ptr<float>() + r * columns;
    float peak = in[0];
    for (int64_t c = 1; c < columns; ++c) peak = std::max(peak, in[c]);
    float total = 0.0f;
    for (int64_t c = 0; c < columns; ++c) {
      o[c] = std::exp(in[c] - peak);
      total += o[c];
    }
    const float inverse = 1.0f / total;
    for (int64_t c = 0; c < columns; ++c) o[c] *= inverse;
  }
  return out;
}
