#include <algorithm>

torch::Tensor forward(torch::Tensor a, torch::Tensor b) {
  const int64_t tile_k = 64, tile_n = 256;
  const int64_t rows = a.size(0), inner = a.size(1), columns = b.size(1);
  auto out = torch::empty({rows, columns}, a.options());
  const float* left = a.data_ptr<float>();
  const float* right = b.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t i = 0; i < rows * columns; ++i) o[i] = 0.0f;
  for (int64_t j0 = 0; j0 < columns; j0 += tile_n) {
    const int64_t j1 = std::min(j0 + tile_n, columns);
    for (int64_t k0 = 0; k0 < inner; k0 += tile_k) {
      const int64_t k1 = std::min(k0 + tile_k, inner);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t k = k0; k < k1; ++k) {
          const float v = left[i * inner + k];
          for (int64_t j = j0; j < j1; ++j) o[i * columns + j] += v * right[k * columns + j];
        }
      }
    }
  }
  return out;
}
