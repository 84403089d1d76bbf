// Binds plain functions to Python without instantiating pybind11 in each extension.
// binding.cpp, compiled once, converts the arguments and errors with pybind11's and torch's own code.
// A type that is not listed here fails to compile, and the build goes on with pybind11 itself.
#pragma once

#include <Python.h>

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#define KBE_RESULT_TYPES(X)             \
  X(at::Tensor)                         \
  X(bool)                               \
  X(int)                                \
  X(long)                               \
  X(float)                              \
  X(double)                             \
  X(std::vector<at::Tensor>)            \
  X(std::tuple<at::Tensor, at::Tensor>) \
  X(std::tuple<at::Tensor, at::Tensor, at::Tensor>)

#define KBE_ARGUMENT_TYPES(X) \
  KBE_RESULT_TYPES(X)         \
  X(unsigned)                 \
  X(unsigned long)            \
  X(long long)                \
  X(unsigned long long)       \
  X(std::string)              \
  X(at::IntArrayRef)          \
  X(std::vector<int>)         \
  X(std::vector<long>)        \
  X(std::optional<at::Tensor>)

#pragma GCC visibility push(hidden)
namespace kbe_binding {

struct Call;

template <class T>
struct Type {};

#define KBE_DECLARE(...)                                      \
  __VA_ARGS__& argument(Call&, int index, Type<__VA_ARGS__>); \
  const char* type_name(Type<__VA_ARGS__>);
KBE_ARGUMENT_TYPES(KBE_DECLARE)
#undef KBE_DECLARE

#define KBE_DECLARE(...) void set_result(Call&, const __VA_ARGS__& value, Type<__VA_ARGS__>);
KBE_RESULT_TYPES(KBE_DECLARE)
#undef KBE_DECLARE

inline const char* type_name(Type<void>) {
  return "None";
}

struct Function {
  const char* name;
  const char* doc;
  bool torch_errors;
  void (*target)();
  void (*invoke)(Call&, void (*target)());
  int arity;
  const char* const* type_names;  // the result's, then each argument's
};

PyObject* make_module(const char* name, const Function* functions, int count);

template <class Indices, class Result, class... Args>
struct Invoker;

template <size_t... Index, class Result, class... Args>
struct Invoker<std::index_sequence<Index...>, Result, Args...> {
  static void invoke(Call& call, void (*target)()) {
    auto function = reinterpret_cast<Result (*)(Args...)>(target);
    if constexpr (std::is_void_v<Result>) {
      function(static_cast<Args&&>(argument(call, Index, Type<std::decay_t<Args>>{}))...);
    } else {
      set_result(
          call,
          function(static_cast<Args&&>(argument(call, Index, Type<std::decay_t<Args>>{}))...),
          Type<std::decay_t<Result>>{});
    }
  }
};

template <class Result, class... Args>
Function describe(Result (*function)(Args...), const char* name, const char* doc, bool torch_errors) {
  auto names = new const char* [] { type_name(Type<std::decay_t<Result>>{}), type_name(Type<std::decay_t<Args>>{})... };
  auto invoke = Invoker<std::index_sequence_for<Args...>, Result, Args...>::invoke;
  return {name, doc, torch_errors, reinterpret_cast<void (*)()>(function), invoke, sizeof...(Args), names};
}

// Takes its argument as torch::wrap_pybind_function does, so a name that is overloaded or a template is an error.
template <class F>
Function bind(F&& function, const char* name, const char* doc, bool torch_errors) {
  return describe(function, name, doc, torch_errors);
}

}  // namespace kbe_binding
#pragma GCC visibility pop
