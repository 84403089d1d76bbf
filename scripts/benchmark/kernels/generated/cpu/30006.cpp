#include <algorithm>
#include <cmath>

static float log_sigmoid(float v) {
  return std::min(v, 0.0f) - std::log1p(std::exp(-std::fabs(v)));
}

torch::Tensor forward(torch::Tensor x) {
  const int64_t planes = x.size(0) * x.size(1), height = x.size(2), width = x.size(3);
  auto out = torch::empty({x.size(0), x.size(1)}, x.options());
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t p = 0; p < planes; ++p) {
    float squares = 0.0f;
    for (int64_t y = 0; y < height / 2; ++y) {
      for (int64_t i = 0; i < width / 2; ++i) {
        const float* cell = in + (p * height + 2 * y) * width + 2 * i;
        const float top = log_sigmoid(cell[0]) + log_sigmoid(cell[1]);
        const float bottom = log_sigmoid(cell[width]) + log_sigmoid(cell[width + 1]);
        const float mean = 0.25f * (top + bottom);
        squares += mean * mean;
      }
    }
    o[p] = std::sqrt(squares);
  }
  return out;
}
