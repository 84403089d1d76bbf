#include <algorithm>
#include <cmath>

torch::Tensor forward(torch::Tensor x) {
  const int64_t rows = x.size(0) * x.size(1), dim = x.size(2);
  auto out = torch::empty({x.size(0), x.size(1)}, x.options());
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = in + r * dim;
    float peak = row[0];
    for (int64_t d = 1; d < dim; ++d) peak = std::max(peak, row[d]);
    float total = 0.0f;
    for (int64_t d = 0; d < dim; ++d) total += std::exp(row[d] - peak);
    o[r] = peak + std::log(total);
  }
  return out;
}
