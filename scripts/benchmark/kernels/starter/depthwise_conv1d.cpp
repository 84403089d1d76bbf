torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const int64_t taps = 5, pad = 2;
  const int64_t batch = x.size(0), channels = x.size(1), length = x.size(2);
  auto out = torch::empty_like(x);
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t c = 0; c < channels; ++c) {
      const float* in = x.data_ptr<float>() + (n * channels + c) * length;
      float* o = out.data_ptr<float>() + (n * channels + c) * length;
      for (int64_t i = 0; i < length; ++i) {
        float sum = b[c];
        for (int64_t t = 0; t < taps; ++t) {
          const int64_t j = i + t - pad;
          if (j >= 0 && j < length) sum += w[c * taps + t] * in[j];
        }
        o[i] = sum;
      }
    }
  }
  return out;
}
