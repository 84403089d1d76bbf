// The half of binding.h that needs pybind11. Compiled once, and linked into each extension that uses it.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/utils/pybind.h>

#include "binding.h"

namespace kbe_binding {

struct Call {
  const py::args& args;
  std::vector<std::shared_ptr<void>> casters;  // they own the converted arguments
  py::object result = py::none();
};

namespace {

struct Mismatch {};

template <class T>
T& convert(Call& call, int index) {
  auto caster = std::make_shared<py::detail::make_caster<T>>();
  if (!caster->load(PyTuple_GET_ITEM(call.args.ptr(), index), true)) {
    throw Mismatch{};
  }
  auto value = std::make_shared<T>(py::detail::cast_op<T>(std::move(*caster)));
  call.casters.push_back(caster);
  call.casters.push_back(value);
  return *value;
}

std::string mismatch_message(const Function& function, const py::args& args, const py::kwargs& kwargs) {
  std::string text = function.name;
  text += "(): incompatible function arguments. The following argument types are supported:\n    1. (";
  for (int i = 0; i < function.arity; ++i) {
    text += (i ? ", arg" : "arg") + std::to_string(i) + ": " + function.type_names[i + 1];
  }
  text += std::string(") -> ") + function.type_names[0] + "\n\nInvoked with types: ";
  const char* separator = "";
  for (auto value : args) {
    text += std::exchange(separator, ", ") + std::string(Py_TYPE(value.ptr())->tp_name);
  }
  for (auto [key, value] : kwargs) {
    text += std::exchange(separator, ", ") + std::string(py::str(key)) + "=" + Py_TYPE(value.ptr())->tp_name;
  }
  return text;
}

py::object run(const Function& function, const py::args& args, const py::kwargs& kwargs) {
  try {
    if (static_cast<int>(args.size()) != function.arity || !kwargs.empty()) {
      throw Mismatch{};
    }
    Call call{args};
    if (function.torch_errors) {
      torch::wrap_pybind_function([&] { function.invoke(call, function.target); })();
    } else {
      function.invoke(call, function.target);
    }
    return call.result;
  } catch (const Mismatch&) {
    throw py::type_error(mismatch_message(function, args, kwargs));
  }
}

template <class T>
const char* python_name() {
  if constexpr (std::is_same_v<T, bool>) return "bool";
  else if constexpr (std::is_integral_v<T>) return "int";
  else if constexpr (std::is_floating_point_v<T>) return "float";
  else if constexpr (std::is_same_v<T, at::Tensor>) return "torch.Tensor";
  else if constexpr (std::is_same_v<T, std::string>) return "str";
  else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) return "torch.Tensor | None";
  else if constexpr (std::is_convertible_v<T, at::IntArrayRef> || std::is_same_v<T, std::vector<int>>) return "Sequence[int]";
  else return "Sequence[torch.Tensor]";
}

}  // namespace

#define KBE_DEFINE(...)                                                                                         \
  __VA_ARGS__& argument(Call& call, int index, Type<__VA_ARGS__>) { return convert<__VA_ARGS__>(call, index); } \
  const char* type_name(Type<__VA_ARGS__>) { return python_name<__VA_ARGS__>(); }
KBE_ARGUMENT_TYPES(KBE_DEFINE)
#undef KBE_DEFINE

#define KBE_DEFINE(...) \
  void set_result(Call& call, const __VA_ARGS__& value, Type<__VA_ARGS__>) { call.result = py::cast(value); }
KBE_RESULT_TYPES(KBE_DEFINE)
#undef KBE_DEFINE

at::Tensor make_variable(at::Tensor data, bool requires_grad) {
  return torch::autograd::make_variable(std::move(data), requires_grad);
}

PyObject* make_module(const char* name, const Function* functions, int count) {
  try {
    py::detail::get_internals();
    auto module = py::module_::create_extension_module(name, nullptr, new PyModuleDef());
    for (int i = 0; i < count; ++i) {
      auto call = [function = functions[i]](const py::args& args, const py::kwargs& kwargs) {
        return run(function, args, kwargs);
      };
      module.def(functions[i].name, call, functions[i].doc);
    }
    return module.release().ptr();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
    return nullptr;
  }
}

}  // namespace kbe_binding
