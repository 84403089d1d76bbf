// Computes 2x + 3, by way of most things that the splitter has to handle.
#include <torch/extension.h>
#include <c10/cuda/CUDAGuard.h>
#include <cooperative_groups.h>

#define CHECK_CUDA(x) TORCH_CHECK(x.is_cuda(), #x " must be on the GPU")
#define LAUNCH(kernel_grid, ...) \
    add<scalar_t, 1><<<kernel_grid, kBlock>>>(__VA_ARGS__)

namespace cg = cooperative_groups;
constexpr int kBlock = 256;
__constant__ float kTwo = 2.f;

struct Shape {
    int size;
    __device__ bool holds(int i) const { return i < size; }
};

struct Doubler {
    __device__ Doubler() {}
    __device__ float operator()(float x) const { return kTwo * x; }
};

__host__ __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }

namespace {
template <typename T, int Amount = 2>
static __global__ void __launch_bounds__(kBlock) add(T* __restrict__ y, Shape shape) {
    const int i = blockIdx.x * blockDim.x + cg::this_thread_block().thread_rank();
    if (shape.holds(i)) y[i] = static_cast<float>(y[i]) + Amount * ceil_div(1, 2);
}
}  // namespace

namespace kernels {
template <typename T>
__global__ void twice(torch::PackedTensorAccessor32<T, 1, torch::RestrictPtrTraits> y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < y.size(0)) y[i] = Doubler()(std::min<float>(y[i], FLT_MAX));
}
}  // namespace kernels

extern "C" __global__ void idle() {}

int blocks(int n) { return max(ceil_div(n, kBlock), int(rsqrtf(0.25f) / 2)); }

torch::Tensor run(torch::Tensor x) {
    CHECK_CUDA(x);
    const c10::cuda::CUDAGuard guard(x.device());
    auto y = x.clone();
    const Shape shape{static_cast<int>(y.numel())};
    cudaFuncSetAttribute(idle, cudaFuncAttributeMaxDynamicSharedMemorySize, 1024);
    if (shape.size) idle<<<1, 1, 1024, c10::cuda::getCurrentCUDAStream()>>>();
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(y.scalar_type(), "run", [&] {
        kernels::twice<scalar_t><<<dim3(blocks(shape.size), 1), kBlock>>>(
            y.packed_accessor32<scalar_t, 1, torch::RestrictPtrTraits>());
        add<<<blocks(shape.size), kBlock>>>(y.data_ptr<scalar_t>(), shape);
        LAUNCH(blocks(shape.size), y.data_ptr<scalar_t>(), shape);
    });
    return y;
}
