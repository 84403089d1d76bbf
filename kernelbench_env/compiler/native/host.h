// What nvcc gives the host code of a .cu file, for when g++ compiles that code alone.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cmath>

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t stream = 0);

// CUDA's own forms of these, which take a kernel, are visible to nvcc alone.
template <class... Args>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Args...), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}
template <class... Args>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Args...)) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}
template <class... Args>
cudaError_t cudaFuncSetCacheConfig(void (*kernel)(Args...), cudaFuncCache preference) {
  return cudaFuncSetCacheConfig(reinterpret_cast<const void*>(kernel), preference);
}

// So is this. It is part of a kernel's mangled name, so it must be in the namespace where torch has it.
namespace torch::headeronly {
template <class T>
struct RestrictPtrTraits {
  using PtrType = T* __restrict__;
};
}  // namespace torch::headeronly
namespace at {
using torch::headeronly::RestrictPtrTraits;
}

// A template, so that it gives way to a C library that has this.
template <class = void>
static inline float rsqrtf(float x) { return 1 / std::sqrt(double(x)); }

// The same overloads as CUDA's, so that min(int, int64_t) is as ambiguous here as it is there.
#define KBE_INTEGERS(Result, A, B)                                             \
  static inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  static inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define KBE_WIDTH(T)                               \
  KBE_INTEGERS(T, T, T)                            \
  KBE_INTEGERS(unsigned T, unsigned T, unsigned T) \
  KBE_INTEGERS(unsigned T, T, unsigned T)          \
  KBE_INTEGERS(unsigned T, unsigned T, T)
#define KBE_REALS(Result, A, B)                                  \
  static inline Result min(A a, B b) { return std::fmin(a, b); } \
  static inline Result max(A a, B b) { return std::fmax(a, b); }
KBE_WIDTH(int)
KBE_WIDTH(long)
KBE_WIDTH(long long)
KBE_REALS(float, float, float)
KBE_REALS(double, double, double)
KBE_REALS(double, float, double)
KBE_REALS(double, double, float)
#undef KBE_INTEGERS
#undef KBE_WIDTH
#undef KBE_REALS
