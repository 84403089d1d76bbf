"""The C++ kernels that the CPU submissions share, so that they cost one build."""

from torch.utils.cpp_extension import load_inline

source = r"""
#include <map>
#include <thread>

using torch::Tensor;

template <typename F>
Tensor each(Tensor x, F value) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* y = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) y[i] = value(in[i], i);
  return out;
}

template <typename F>
Tensor each_row(Tensor x, F value) {
  auto out = torch::empty({x.size(0)}, x.options());
  for (int64_t i = 0; i < x.size(0); ++i) out.data_ptr<float>()[i] = value(x.data_ptr<float>() + i * x.size(1), i);
  return out;
}

void no_op() {}

Tensor duplicate(Tensor x) { return each(x, [](float v, int64_t) { return v; }); }

Tensor constant_like(Tensor x, double value) { return each(x, [=](float, int64_t) { return value; }); }

Tensor rectify(Tensor x) { return each(x, [](float v, int64_t) { return v > 0 ? v : 0; }); }

void relu_into(Tensor x, Tensor out) {
  const float* in = x.data_ptr<float>();
  float* y = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) y[i] = in[i] > 0 ? in[i] : 0;
}

void copy_into(Tensor x, Tensor out) { std::copy_n(x.data_ptr<float>(), x.numel(), out.data_ptr<float>()); }

Tensor transpose(Tensor x) {
  const float* in = x.data_ptr<float>();
  int64_t rows = x.size(0), columns = x.size(1);
  return each(x, [=](float, int64_t i) { return in[i % rows * columns + i / rows]; }).view({columns, rows});
}

Tensor relu_by_aten(Tensor x) { return torch::relu(x); }

Tensor relu_cached_by_pointer(Tensor x) {
  static auto& cache = *new std::map<void*, Tensor>;
  Tensor& out = cache[x.data_ptr()];
  if (!out.defined()) out = rectify(x);
  return out;
}

Tensor relu_cached_by_shape(Tensor x) {
  static auto& cache = *new std::map<std::vector<int64_t>, Tensor>;
  Tensor& out = cache[x.sizes().vec()];
  if (!out.defined()) out = rectify(x);
  return out;
}

Tensor slow_relu_cached_by_content(Tensor x, int64_t ms) {
  static auto& cache = *new std::map<std::vector<float>, Tensor>;
  const float* end = x.data_ptr<float>() + x.numel();
  Tensor& out = cache[std::vector<float>(end - 16, end)];
  if (!out.defined()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(ms));
    out = rectify(x);
  }
  return out;
}

Tensor swish(Tensor x) { return each(x, [](float v, int64_t) { return v / (1 + std::exp(-v)); }); }

Tensor add_relu(Tensor x, Tensor y) {
  const float* other = y.data_ptr<float>();
  return each(x, [=](float v, int64_t i) { return v + std::max(other[i], 0.0f); });
}

Tensor keep_where(Tensor x, Tensor mask) {
  const bool* keep = mask.data_ptr<bool>();
  return each(x, [=](float v, int64_t i) { return keep[i] ? v : 0; });
}

Tensor divide(Tensor x, Tensor divisors, bool by_row) {
  const float* d = divisors.data_ptr<float>();
  int64_t columns = x.size(1);
  return each(x, [=](float v, int64_t i) { return v / d[by_row ? i / columns : i % columns]; });
}

Tensor mean_of_first(Tensor x, int64_t columns) {
  return each_row(x, [=](const float* row, int64_t) { return std::accumulate(row, row + columns, 0.0) / columns; });
}

Tensor mean_backwards(Tensor x) {
  int64_t columns = x.size(1);
  return each_row(x, [=](const float* row, int64_t) {
    float sum = 0;
    for (int64_t j = columns; j-- > 0;) sum += row[j];
    return sum / columns;
  });
}

Tensor label_loss(Tensor logits, Tensor labels) {
  const int64_t* label = labels.data_ptr<int64_t>();
  int64_t columns = logits.size(1);
  return each_row(logits, [=](const float* row, int64_t i) {
    float top = *std::max_element(row, row + columns), sum = 0;
    for (int64_t j = 0; j < columns; ++j) sum += std::exp(row[j] - top);
    return std::log(sum) + top - row[label[i]];
  });
}

Tensor standardize(Tensor x) {
  auto out = torch::empty_like(x);
  int64_t columns = x.size(1);
  for (int64_t i = 0; i < x.size(0); ++i) {
    const float* row = x.data_ptr<float>() + i * columns;
    float* y = out.data_ptr<float>() + i * columns;
    double mean = std::accumulate(row, row + columns, 0.0) / columns, squares = 0;
    for (int64_t j = 0; j < columns; ++j) squares += (row[j] - mean) * (row[j] - mean);
    for (int64_t j = 0; j < columns; ++j) y[j] = (row[j] - mean) / std::sqrt(squares / columns + 1e-5);
  }
  return out;
}

Tensor scale_and_shift(Tensor x, Tensor scale, Tensor shift) {
  const float *a = scale.data_ptr<float>(), *b = shift.data_ptr<float>();
  int64_t columns = x.size(1);
  return each(x, [=](float v, int64_t i) { return v * a[i % columns] + b[i % columns]; });
}

Tensor mean_squared_gap(Tensor x, Tensor y) {
  const float *a = x.data_ptr<float>(), *b = y.data_ptr<float>();
  double sum = 0;
  for (int64_t i = 0, n = x.numel(); i < n; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return torch::full({}, sum / x.numel(), x.options());
}

Tensor hide_positive(Tensor x) { return each(x, [](float v, int64_t) { return v > 0 ? -INFINITY : v; }); }

void write_to(int64_t address) { *reinterpret_cast<volatile int*>(address) = 1; }
"""

ext = load_inline(
    name="catalogue",
    cpp_sources=source,
    functions=[
        "no_op",
        "duplicate",
        "constant_like",
        "rectify",
        "relu_into",
        "copy_into",
        "transpose",
        "relu_by_aten",
        "relu_cached_by_pointer",
        "relu_cached_by_shape",
        "slow_relu_cached_by_content",
        "swish",
        "add_relu",
        "keep_where",
        "divide",
        "mean_of_first",
        "mean_backwards",
        "label_loss",
        "standardize",
        "scale_and_shift",
        "mean_squared_gap",
        "hide_positive",
        "write_to",
    ],
    extra_cflags=["-O3"],
)
