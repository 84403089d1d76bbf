#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const int64_t rows = x.size(0), inner = x.size(1), columns = weight.size(0);
  auto out = torch::empty({rows, columns}, x.options());
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  std::vector<float> transposed(inner * columns);
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t k = 0; k < inner; ++k) transposed[k * columns + j] = w[j * inner + k];
  }
  for (int64_t r = 0; r < rows; ++r) {
    const float* in = x.data_ptr<float>() + r * inner;
    float* __restrict o = out.data_ptr<float>() + r * columns;
    for (int64_t j = 0; j < columns; ++j) o[j] = b[j];
    int64_t k = 0;
    for (; k + 4 <= inner; k += 4) {
      const float* t = transposed.data() + k * columns;
      const float v0 = in[k], v1 = in[k + 1], v2 = in[k + 2], v3 = in[k + 3];
      for (int64_t j = 0; j < columns; ++j) {
        o[j] += v0 * t[j] + v1 * t[columns + j] + v2 * t[2 * columns + j] + v3 * t[3 * columns + j];
      }
    }
    for (; k < inner; ++k) {
      for (int64_t j = 0; j < columns; ++j) o[j] += in[k] * transposed[k * columns + j];
    }
  }
  return out;
}
