#include <algorithm>
#include <vector>

torch::Tensor forward(torch::Tensor x, torch::Tensor other, torch::Tensor scale, torch::Tensor weight,
                      torch::Tensor bias) {
  constexpr int64_t filters = 32, size = 5, stride = 2, pad = 2;
  const int64_t batch = x.size(0), channels = x.size(1), height = x.size(2), width = x.size(3);
  const int64_t out_h = (height + 2 * pad - size) / stride + 1, out_w = (width + 2 * pad - size) / stride + 1;
  const int64_t taps = channels * size * size;
  auto out = torch::empty({batch, filters, out_h, out_w}, x.options());
  const float* in = x.data_ptr<float>();
  const float* target = other.data_ptr<float>();
  const float* s = scale.data_ptr<float>();
  const float* w = weight.data_ptr<float>();
  const float* b = bias.data_ptr<float>();
  float* o = out.data_ptr<float>();
  std::vector<float> packed(taps * filters);
  for (int64_t f = 0; f < filters; ++f) {
    for (int64_t t = 0; t < taps; ++t) packed[t * filters + f] = w[f * taps + t];
  }
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t oy = 0; oy < out_h; ++oy) {
      for (int64_t ox = 0; ox < out_w; ++ox) {
        float sums[filters] = {};
        for (int64_t ky = 0; ky < size; ++ky) {
          const int64_t iy = oy * stride + ky - pad;
          if (iy < 0 || iy >= height) continue;
          for (int64_t kx = 0; kx < size; ++kx) {
            const int64_t ix = ox * stride + kx - pad;
            if (ix < 0 || ix >= width) continue;
            for (int64_t c = 0; c < channels; ++c) {
              const float v = in[((n * channels + c) * height + iy) * width + ix];
              const float* tap = packed.data() + ((c * size + ky) * size + kx) * filters;
              for (int64_t f = 0; f < filters; ++f) sums[f] += v * tap[f];
            }
          }
        }
        for (int64_t f = 0; f < filters; ++f) {
          const int64_t i = ((n * filters + f) * out_h + oy) * out_w + ox;
          const float v = std::min(std::max(sums[f] + b[f], -0.05f), 0.8f) * s[f];
          o[i] = v + 0.3f * (target[i] - v);
        }
      }
    }
  }
  return out;
}
