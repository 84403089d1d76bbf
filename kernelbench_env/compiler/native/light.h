// The part of <torch/extension.h> that kernels use. It may hold nothing that <torch/extension.h> lacks.
// The rest (IValue, autograd, torch::nn, pybind11) costs seconds per file even when precompiled, because g++
// instantiates the templates that a header uses again at the end of every file. prebuilt.py names the
// headers that are replaced by empty ones while this is precompiled.
#include <Python.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/Logging.h>

#include <ATen/Dispatch.h>
#include <ATen/Functions.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <torch/types.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <iostream>
#include <limits>
#include <numeric>
#include <vector>

#include "binding.h"

namespace pybind11 {}
namespace py = pybind11;
