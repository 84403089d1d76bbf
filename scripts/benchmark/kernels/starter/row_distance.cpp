#include <cmath>

torch::Tensor forward(torch::Tensor x, torch::Tensor y) {
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty({rows}, x.options());
  const float* a = x.data_ptr<float>();
  const float* b = y.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    float squares = 0.0f;
    for (int64_t c = 0; c < columns; ++c) {
      const float difference = a[r * columns + c] - b[r * columns + c];
      squares += difference * difference;
    }
    o[r] = std::sqrt(squares);
  }
  return out;
}
