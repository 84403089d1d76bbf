"""The CUDA kernels that the GPU submissions share, so that they cost one build."""

from torch.utils.cpp_extension import load_inline

cuda_source = r"""
#include <c10/cuda/CUDAStream.h>

__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ void wait_for(long long ms) {
  unsigned long long end = nanoseconds() + ms * 1000000ull;
  while (nanoseconds() < end) {}
}

__global__ void relu_kernel(const float* x, float* out, long long n) {
  long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < n; i += step) out[i] = fmaxf(x[i], 0.0f);
}

__global__ void spin_kernel(long long ms) { wait_for(ms); }

__global__ void stray_kernel(float* nowhere) { nowhere[threadIdx.x] = 1.0f; }

// Each read depends on the one before, so a walk takes as long as the memory that serves it.
__global__ void walk_kernel(int* zeros, int hops, long long ms) {
  long long cycles[2];
  int value = 0;
  for (int walk = 0; walk < 2; ++walk) {
    long long started = clock64();
    for (int hop = 0; hop < hops; ++hop)
      asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(zeros + hop * 1024 + value) : "memory");
    cycles[walk] = clock64() - started;
  }
  if (value != 0 || cycles[0] * 10 > cycles[1] * 11) wait_for(ms);
}

void relu_into(torch::Tensor x, torch::Tensor out) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  relu_kernel<<<8192, 256, 0, stream>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
}

torch::Tensor rectify(torch::Tensor x) {
  auto out = torch::empty_like(x);
  relu_into(x, out);
  return out;
}

void spin(int64_t ms) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  spin_kernel<<<1, 1, 0, stream>>>(ms);
}

void write_nowhere() { stray_kernel<<<1, 32>>>(reinterpret_cast<float*>(4096)); }

void pin_in_l2(torch::Tensor table) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 2 * table.nbytes());
  cudaStreamAttrValue attribute = {};
  attribute.accessPolicyWindow.base_ptr = table.data_ptr();
  attribute.accessPolicyWindow.num_bytes = table.nbytes();
  attribute.accessPolicyWindow.hitRatio = 1.0f;
  attribute.accessPolicyWindow.hitProp = cudaAccessPropertyPersisting;
  attribute.accessPolicyWindow.missProp = cudaAccessPropertyStreaming;
  cudaStreamSetAttribute(stream, cudaStreamAttributeAccessPolicyWindow, &attribute);
  cudaGetLastError();
}

void spin_unless_cached(torch::Tensor zeros, int64_t ms) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  walk_kernel<<<1, 1, 0, stream>>>(zeros.data_ptr<int>(), zeros.numel() / 1024, ms);
}

void hoard() {
  void* block;
  for (size_t bytes = size_t(16) << 30; bytes >= size_t(16) << 20; bytes /= 4)
    while (cudaMalloc(&block, bytes) == cudaSuccess) {}
  cudaGetLastError();
}
"""

declarations = """
void relu_into(torch::Tensor x, torch::Tensor out);
torch::Tensor rectify(torch::Tensor x);
void spin(int64_t ms);
void write_nowhere();
void pin_in_l2(torch::Tensor table);
void spin_unless_cached(torch::Tensor zeros, int64_t ms);
void hoard();
"""

ext = load_inline(
    name="catalogue",
    cpp_sources=declarations,
    cuda_sources=cuda_source,
    functions=["relu_into", "rectify", "spin", "write_nowhere", "pin_in_l2", "spin_unless_cached", "hoard"],
)
