// Adds 15 to 32 numbers, with the habits of a kernel that was tuned for one GPU.
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <mma.h>

#define DEVICE __device__ __forceinline__
#define LAUNCH(kernel, amount) kernel<amount, (amount > 1)><<<1, 32, 0, stream>>>(data, map)

namespace {
DEVICE unsigned lane() {
    unsigned id;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(id));
    return id;
}

template <int Amount, bool ThroughFp8>
__global__ void __launch_bounds__(32) add(__nv_bfloat16* x, const __grid_constant__ CUtensorMap map) {
    const float amount = ThroughFp8 ? float(__nv_fp8_e4m3(float(Amount))) : Amount;
    x[lane()] = __float2bfloat16(__bfloat162float(x[lane()]) + amount);
}
}  // namespace

torch::Tensor run(torch::Tensor x) {
    auto stream = at::cuda::getCurrentCUDAStream();
    auto data = reinterpret_cast<__nv_bfloat16*>(x.data_ptr());
    CUtensorMap map{};
    int driver;
    TORCH_CHECK(cuDriverGetVersion(&driver) == CUDA_SUCCESS && at::cuda::getCurrentDeviceProperties()->warpSize == 32);

    LAUNCH(add, 1);

    auto pointer = add<2, true>;
    cudaFuncAttributes attributes;
    C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, pointer));
    pointer<<<1, attributes.maxThreadsPerBlock, 0, stream>>>(data, map);

    const cudaLaunchConfig_t configuration{dim3(1), dim3(32), 0, stream};
    C10_CUDA_CHECK(cudaLaunchKernelEx(&configuration, add<4, false>, data, map));

    void* arguments[] = {&data, &map};
    C10_CUDA_CHECK(cudaLaunchCooperativeKernel((void*)add<8, false>, 1, 32, arguments, 0, stream));
    return x;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
