#include <algorithm>

torch::Tensor forward(torch::Tensor x) {
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty({columns}, x.options());
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t c = 0; c < columns; ++c) o[c] = in[c];
  for (int64_t r = 1; r < rows; ++r) {
    const float* row = in + r * columns;
    for (int64_t c = 0; c < columns; ++c) o[c] = std::max(o[c], row[c]);
  }
  return out;
}
