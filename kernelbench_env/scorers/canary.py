"""The known-good kernel that a device must grade as correct before it grades anything else."""

from kernelbench_env.problem import Problem
from kernelbench_env.verdict import Language

PROBLEM = Problem(
    id="canary",
    name="canary",
    source="""import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * x + 1

def get_inputs():
    return [torch.rand(1 << 16)]

def get_init_inputs():
    return []
""",
)

_EXTENSION = """import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("canary", {sources}, functions=["run"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.run(x.float()).to(x.dtype)
"""

_CPP = """
torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* out = y.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] * in[i] + 1;
  return y;
}
"""

_CUDA = """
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

_TRITON = """import torch
import triton
import triton.language as tl

@triton.jit
def square_plus_one(source, target):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(source + offsets)
    tl.store(target + offsets, x * x + 1)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        square_plus_one[(x.numel() // 256,)](x, y)
        return y
"""


def solution(language: Language) -> str:
    if language == "triton":
        return _TRITON
    sources = repr(_CPP) if language == "cpp" else f"'torch::Tensor run(torch::Tensor x);', {_CUDA!r}"
    return _EXTENSION.format(sources=sources)
