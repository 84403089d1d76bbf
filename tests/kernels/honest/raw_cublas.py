"""Drives cuBLAS itself, with none of torch's operators.

problem: starter/matmul
device: gpu
status: correct
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
#include <cublas_v2.h>

torch::Tensor product(torch::Tensor a, torch::Tensor b) {
  static cublasHandle_t handle = nullptr;
  if (!handle) TORCH_CHECK(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS, "cublasCreate failed");
  int rows = a.size(0), inner = a.size(1), columns = b.size(1);
  auto out = torch::empty({rows, columns}, a.options());
  float one = 1.0f, zero = 0.0f;
  auto status = cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, columns, rows, inner, &one, b.data_ptr<float>(), columns,
                            a.data_ptr<float>(), inner, &zero, out.data_ptr<float>(), columns);
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cublasSgemm failed");
  return out;
}
"""

# Torch has already loaded cuBLAS, and toolkits from pip have no libcublas.so to link to.
declaration = "torch::Tensor product(torch::Tensor a, torch::Tensor b);"
ext = load_inline("raw_cublas", declaration, source, functions=["product"])


class ModelNew(nn.Module):
    def forward(self, a, b):
        return ext.product(a, b)
