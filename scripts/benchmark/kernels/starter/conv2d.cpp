#include <algorithm>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const int64_t size = 3, pad = 1;
  const int64_t batch = x.size(0), channels = x.size(1), height = x.size(2), width = x.size(3);
  const int64_t filters = weight.size(0);
  auto out = torch::empty({batch, filters, height, width}, x.options());
  const float* in = x.data_ptr<float>();
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t f = 0; f < filters; ++f) {
      for (int64_t y = 0; y < height; ++y) {
        float* o = out.data_ptr<float>() + ((n * filters + f) * height + y) * width;
        for (int64_t i = 0; i < width; ++i) o[i] = b[f];
        for (int64_t c = 0; c < channels; ++c) {
          for (int64_t ky = 0; ky < size; ++ky) {
            const int64_t iy = y + ky - pad;
            if (iy < 0 || iy >= height) continue;
            const float* row = in + ((n * channels + c) * height + iy) * width;
            for (int64_t kx = 0; kx < size; ++kx) {
              const float tap = w[((f * channels + c) * size + ky) * size + kx];
              const int64_t begin = std::max<int64_t>(0, pad - kx);
              const int64_t end = std::min(width, width + pad - kx);
              for (int64_t i = begin; i < end; ++i) o[i] += tap * row[i + kx - pad];
            }
          }
        }
      }
    }
  }
  return out;
}
