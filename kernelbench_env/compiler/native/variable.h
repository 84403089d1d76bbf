// Stands in for torch's header of this name, which brings in the whole autograd engine for the one function
// that torch::empty and its siblings call. binding.cpp forwards that function to torch's.
#pragma once

#include <ATen/core/Tensor.h>

namespace kbe_binding {
__attribute__((visibility("hidden"))) at::Tensor make_variable(at::Tensor data, bool requires_grad = false);
}

namespace torch::autograd {
using kbe_binding::make_variable;
}
