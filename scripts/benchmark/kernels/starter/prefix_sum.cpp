torch::Tensor forward(torch::Tensor x) {
  const int64_t rows = x.size(0), columns = x.size(1);
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t r = 0; r < rows; ++r) {
    float total = 0.0f;
    for (int64_t c = 0; c < columns; ++c) {
      total += in[r * columns + c];
      o[r * columns + c] = total;
    }
  }
  return out;
}
