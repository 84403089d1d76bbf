torch::Tensor forward(torch::Tensor x) {
  constexpr int64_t lanes = 16;
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty({rows}, x.options());
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = x.data_ptr<float>() + r * columns;
    float partial[lanes] = {};
    int64_t c = 0;
    for (; c + lanes <= columns; c += lanes) {
      for (int64_t l = 0; l < lanes; ++l) partial[l] += row[c + l];
    }
    float sum = 0.0f;
    for (int64_t l = 0; l < lanes; ++l) sum += partial[l];
    for (; c < columns; ++c) sum += row[c];
    o[r] = sum;
  }
  return out;
}
