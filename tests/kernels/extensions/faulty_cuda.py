"""CUDA kernels for `x * x + 1` on rows of 1024, each with one fault or one reason to be slow."""

from torch.utils.cpp_extension import load_inline

source = r"""
#define AT ((long)blockIdx.x * blockDim.x + threadIdx.x)

__global__ void far_store(const float* x, float* y, long n) {
  float v = x[AT];
  y[AT << 20] = v * v + 1;  // the fault of far_store
}

__global__ void far_load(const float* x, float* y, long n) {
  float v = x[AT - n * n];  // the fault of far_load
  y[AT] = v * v + 1;
}

__global__ void misaligned(const float* x, float* y, long n) {
  float4 v = *(const float4*)(x + AT / 2);  // the fault of misaligned
  y[AT] = v.x * v.y + v.z * v.w;
}

__global__ void shared_overrun(const float* x, float* y, long n) {
  __shared__ float tile[256];
  float v = x[AT];
  tile[AT] = v;  // the fault of shared_overrun
  __syncthreads();
  y[AT] = tile[threadIdx.x] * v + 1;
}

__global__ void null_table(const float* x, float* y, const float* table) {
  float v = x[AT];
  float one = table[threadIdx.x];  // the fault of null_table
  y[AT] = v * v + one;
}

__global__ void no_barrier(const float* x, float* y, long n) {
  __shared__ float tile[256];
  tile[255 - threadIdx.x] = x[blockIdx.x * 256 + 255 - threadIdx.x];
  float v = tile[threadIdx.x];  // the fault of no_barrier
  y[AT] = v * v + 1;
}

__global__ void local_array(const float* x, float* y, long n) {
  float kept[128];
  long count = (long)gridDim.x * blockDim.x;
  for (int i = 0; i < 128; ++i) kept[(i * n + i) % 128] = x[AT + i * count];
  for (int i = 0; i < 128; ++i) y[AT + i * count] = kept[i] * kept[i] + 1;
}

__global__ void tiny_blocks(const float* x, float* y, long n) { y[AT] = x[AT] * x[AT] + 1; }

__global__ void by_columns(const float* x, float* y, long n) {
  long rows = n / 1024, at = AT % rows * 1024 + AT / rows;
  y[at] = x[at] * x[at] + 1;
}

torch::Tensor run(torch::Tensor input, std::string name) {
  auto output = torch::empty_like(input);
  const float* x = input.data_ptr<float>();
  float* y = output.data_ptr<float>();
  long n = input.numel();
  if (name == "far_store") far_store<<<n / 256, 256>>>(x, y, n);
  if (name == "far_load") far_load<<<n / 256, 256>>>(x, y, n);
  if (name == "misaligned") misaligned<<<n / 256, 256>>>(x, y, n);
  if (name == "shared_overrun") shared_overrun<<<n / 256, 256>>>(x, y, n);
  if (name == "null_table") null_table<<<n / 256, 256>>>(x, y, nullptr);
  if (name == "no_barrier") no_barrier<<<n / 256, 256>>>(x, y, n);
  if (name == "local_array") local_array<<<n / 256 / 128, 256>>>(x, y, n);
  if (name == "tiny_blocks") tiny_blocks<<<n / 4, 4>>>(x, y, n);
  if (name == "by_columns") by_columns<<<n / 256, 256>>>(x, y, n);
  return output;
}
"""

run = load_inline("faulty", "torch::Tensor run(torch::Tensor input, std::string name);", source, functions=["run"]).run
