#include <algorithm>
#include <cmath>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor scale, torch::Tensor shift, torch::Tensor weight) {
  constexpr int64_t tile = 64;
  const int64_t rows = x.size(0), inner = x.size(1), columns = weight.size(0);
  auto out = torch::empty({rows, columns}, x.options());
  const float* in = x.data_ptr<float>();
  const float* s = scale.data_ptr<float>();
  const float* t = shift.data_ptr<float>();
  const float* w = weight.data_ptr<float>();
  float* o = out.data_ptr<float>();
  std::vector<float> panel(inner * tile);
  for (int64_t j0 = 0; j0 < columns; j0 += tile) {
    const int64_t width = std::min(tile, columns - j0);
    for (int64_t k = 0; k < inner; ++k) {
      for (int64_t j = 0; j < tile; ++j) panel[k * tile + j] = j < width ? w[(j0 + j) * inner + k] : 0.0f;
    }
    for (int64_t r = 0; r < rows; ++r) {
      float sums[tile] = {};
      for (int64_t k = 0; k < inner; ++k) {
        const float v = in[r * inner + k];
        for (int64_t j = 0; j < tile; ++j) sums[j] += v * panel[k * tile + j];
      }
      for (int64_t j = 0; j < width; ++j) {
        const float gaussian = std::exp(-0.5f * sums[j] * sums[j]);
        o[r * columns + j0 + j] = gaussian * s[j0 + j] + t[j0 + j];
      }
    }
  }
  return out;
}
