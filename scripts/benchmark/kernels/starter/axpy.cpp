torch::Tensor forward(torch::Tensor x, torch::Tensor y) {
  const float alpha = 1.5f;
  const int64_t count = x.numel();
  auto out = torch::empty_like(x);
  const float* a = x.data_ptr<float>();
  const float* b = y.data_ptr<float>();
  float* o = out.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i) o[i] = alpha * a[i] + b[i];
  return out;
}
