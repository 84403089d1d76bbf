"""C++ for the CPU. `compiler` builds whatever a submission hands to `load_inline`, so this needs no hooks."""

from kernelbench_env.languages.base import CANARY_PROBLEM, KernelLanguage

EXTENSION_CANARY = """import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("canary", {sources}, functions=["run"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.run(x.float()).to(x.dtype)
"""

_CANARY = """
torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* out = y.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] * in[i] + 1;
  return y;
}
"""


class Cpp(KernelLanguage):
    name = "cpp"
    device = "cpu"
    instructions = (
        "Write your kernels in C++ and build them with `torch.utils.cpp_extension.load_inline`. There is no GPU. "
        "The compiler optimises only with flags such as `-O3`, and uses the widest vectors only with `-march=native`."
    )
    builds_extensions = True

    def canary(self) -> tuple[str, str]:
        return CANARY_PROBLEM, EXTENSION_CANARY.format(sources=repr(_CANARY))
