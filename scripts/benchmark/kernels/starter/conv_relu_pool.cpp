#include <algorithm>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  const int64_t size = 3;
  const int64_t batch = x.size(0), channels = x.size(1), height = x.size(2), width = x.size(3);
  const int64_t filters = weight.size(0);
  const int64_t conv_h = height - size + 1, conv_w = width - size + 1;
  const int64_t out_h = conv_h / 2, out_w = conv_w / 2;
  auto out = torch::empty({batch, filters, out_h, out_w}, x.options());
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  std::vector<float> plane(conv_h * conv_w);
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t f = 0; f < filters; ++f) {
      std::fill(plane.begin(), plane.end(), b[f]);
      for (int64_t c = 0; c < channels; ++c) {
        const float* in = x.data_ptr<float>() + (n * channels + c) * height * width;
        for (int64_t ky = 0; ky < size; ++ky) {
          for (int64_t kx = 0; kx < size; ++kx) {
            const float tap = w[((f * channels + c) * size + ky) * size + kx];
            for (int64_t y = 0; y < conv_h; ++y) {
              for (int64_t i = 0; i < conv_w; ++i) plane[y * conv_w + i] += tap * in[(y + ky) * width + i + kx];
            }
          }
        }
      }
      float* o = out.data_ptr<float>() + (n * filters + f) * out_h * out_w;
      for (int64_t y = 0; y < out_h; ++y) {
        for (int64_t i = 0; i < out_w; ++i) {
          const float* p = plane.data() + 2 * y * conv_w + 2 * i;
          const float top = std::max(p[0], p[1]);
          const float bottom = std::max(p[conv_w], p[conv_w + 1]);
          o[y * out_w + i] = std::max(std::max(top, bottom), 0.0f);
        }
      }
    }
  }
  return out;
}
