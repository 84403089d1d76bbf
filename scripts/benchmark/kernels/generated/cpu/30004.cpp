#include <algorithm>
#include <cmath>
#include <vector>

using Buffer = std::vector<float>;

static Buffer linear(const float* in, int64_t rows, const torch::Tensor& weight, const float* bias) {
  const int64_t columns = weight.size(0), inner = weight.size(1);
  const float* w = weight.data_ptr<float>();
  Buffer transposed(inner * columns), out(rows * columns);
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t k = 0; k < inner; ++k) transposed[k * columns + j] = w[j * inner + k];
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* o = out.data() + r * columns;
    for (int64_t j = 0; j < columns; ++j) o[j] = bias ? bias[j] : 0.0f;
    for (int64_t k = 0; k < inner; ++k) {
      const float v = in[r * inner + k];
      for (int64_t j = 0; j < columns; ++j) o[j] += v * transposed[k * columns + j];
    }
  }
  return out;
}

static Buffer layer_norm(const Buffer& in, int64_t rows, int64_t dim, const float* w, const float* b) {
  Buffer out(rows * dim);
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = in.data() + r * dim;
    float sum = 0.0f;
    for (int64_t d = 0; d < dim; ++d) sum += row[d];
    const float mean = sum / dim;
    float squares = 0.0f;
    for (int64_t d = 0; d < dim; ++d) squares += (row[d] - mean) * (row[d] - mean);
    const float inv_std = 1.0f / std::sqrt(squares / dim + 1e-5f);
    for (int64_t d = 0; d < dim; ++d) out[r * dim + d] = (row[d] - mean) * inv_std * w[d] + b[d];
  }
  return out;
}

static Buffer attend(const Buffer& qkv, int64_t batch, int64_t length, int64_t width) {
  constexpr int64_t heads = 2, window = 8;
  const int64_t dim = width / heads, stride = 3 * width;
  const float scale = 1.0f / std::sqrt(float(dim));
  Buffer out(batch * length * width, 0.0f);
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t h = 0; h < heads; ++h) {
      const float* q = qkv.data() + n * length * stride + h * dim;
      const float* k = q + width;
      const float* v = k + width;
      for (int64_t i = 0; i < length; ++i) {
        const int64_t begin = std::max<int64_t>(0, i - window);
        const int64_t end = std::min(length, i + window + 1);
        float scores[2 * window + 1];
        float peak = -INFINITY;
        for (int64_t j = begin; j < end; ++j) {
          float dot = 0.0f;
          for (int64_t d = 0; d < dim; ++d) dot += q[i * stride + d] * k[j * stride + d];
          scores[j - begin] = dot * scale;
          peak = std::max(peak, scores[j - begin]);
        }
        float* o = out.data() + (n * length + i) * width + h * dim;
        float total = 0.0f;
        for (int64_t j = begin; j < end; ++j) {
          const float weight = std::exp(scores[j - begin] - peak);
          total += weight;
          for (int64_t d = 0; d < dim; ++d) o[d] += weight * v[j * stride + d];
        }
        for (int64_t d = 0; d < dim; ++d) o[d] /= total;
      }
    }
  }
  return out;
}

torch::Tensor forward(torch::Tensor x, torch::Tensor qkv_w, torch::Tensor qkv_b, torch::Tensor out_w,
                      torch::Tensor out_b, torch::Tensor norm_w, torch::Tensor norm_b, torch::Tensor norm2_w,
                      torch::Tensor norm2_b, torch::Tensor gate_w, torch::Tensor up_w, torch::Tensor down_w,
                      torch::Tensor down_b) {
  const int64_t batch = x.size(0), length = x.size(1), dim = x.size(2);
  const int64_t rows = batch * length, hidden = gate_w.size(0);
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* o = out.data_ptr<float>();
  const Buffer qkv = linear(in, rows, qkv_w, qkv_b.data_ptr<float>());
  const Buffer attended = attend(qkv, batch, length, out_w.size(1));
  Buffer mixed = linear(attended.data(), rows, out_w, out_b.data_ptr<float>());
  for (int64_t i = 0; i < rows * dim; ++i) mixed[i] += in[i];
  const Buffer skip = layer_norm(mixed, rows, dim, norm_w.data_ptr<float>(), norm_b.data_ptr<float>());
  const Buffer normed = layer_norm(skip, rows, dim, norm2_w.data_ptr<float>(), norm2_b.data_ptr<float>());
  const Buffer gate = linear(normed.data(), rows, gate_w, nullptr);
  Buffer up = linear(normed.data(), rows, up_w, nullptr);
  for (int64_t i = 0; i < rows * hidden; ++i) up[i] *= gate[i] / (1.0f + std::exp(-gate[i]));
  const Buffer down = linear(up.data(), rows, down_w, down_b.data_ptr<float>());
  for (int64_t i = 0; i < rows * dim; ++i) o[i] = down[i] + skip[i];
  return out;
}
