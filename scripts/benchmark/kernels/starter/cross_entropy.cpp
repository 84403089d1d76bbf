#include <algorithm>
#include <cmath>

torch::Tensor forward(torch::Tensor logits, torch::Tensor labels) {
  const int64_t rows = logits.size(0), classes = logits.size(1);
  auto out = torch::empty({rows}, logits.options());
  const int64_t* label = labels.data_ptr<int64_t>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = logits.data_ptr<float>() + r * classes;
    float peak = row[0];
    for (int64_t c = 1; c < classes; ++c) peak = std::max(peak, row[c]);
    float total = 0.0f;
    for (int64_t c = 0; c < classes; ++c) total += std::exp(row[c] - peak);
    o[r] = std::log(total) + (peak - row[label[r]]);
  }
  return out;
}
