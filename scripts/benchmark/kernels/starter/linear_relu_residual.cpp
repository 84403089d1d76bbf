#include <algorithm>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty_like(x);
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  std::vector<float> transposed(columns * columns);
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t k = 0; k < columns; ++k) transposed[k * columns + j] = w[j * columns + k];
  }
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * columns;
    float* o = out.data_ptr<float>() + r * columns;
    for (int64_t j = 0; j < columns; ++j) o[j] = b[j];
    for (int64_t k = 0; k < columns; ++k) {
      const float v = in[k];
      for (int64_t j = 0; j < columns; ++j) o[j] += v * transposed[k * columns + j];
    }
    for (int64_t j = 0; j < columns; ++j) o[j] = in[j] + std::max(o[j], 0.0f);
  }
  return out;
}
