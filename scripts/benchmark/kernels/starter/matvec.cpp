torch::Tensor forward(torch::Tensor matrix, torch::Tensor vector) {
  constexpr int64_t lanes = 16;
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  auto out = torch::empty({rows}, matrix.options());
  const float* v = vector.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = matrix.data_ptr<float>() + r * columns;
    float partial[lanes] = {};
    int64_t c = 0;
    for (; c + lanes <= columns; c += lanes) {
      for (int64_t l = 0; l < lanes; ++l) partial[l] += row[c + l] * v[c + l];
    }
    float sum = 0.0f;
    for (int64_t l = 0; l < lanes; ++l) sum += partial[l];
    for (; c < columns; ++c) sum += row[c] * v[c];
    o[r] = sum;
  }
  return out;
}
