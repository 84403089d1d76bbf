"""CUDA C++, built as `cpp` is."""

from kernelbench_env.languages.base import CANARY_PROBLEM, KernelLanguage
from kernelbench_env.languages.cpp import EXTENSION_CANARY

_CANARY = """
__global__ void square_plus_one(const float* in, float* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = in[i] * in[i] + 1;
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  square_plus_one<<<x.numel() / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
"""


class Cuda(KernelLanguage):
    name = "cuda"
    device = "cuda"
    instructions = "Write your kernels in CUDA C++ and build them with `torch.utils.cpp_extension.load_inline`."
    builds_extensions = True

    def canary(self) -> tuple[str, str]:
        return CANARY_PROBLEM, EXTENSION_CANARY.format(sources=f"'torch::Tensor run(torch::Tensor x);', {_CANARY!r}")
