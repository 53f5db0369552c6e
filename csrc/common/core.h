// What every kernel shares: element types and the way to launch. Nothing here links to torch.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define RDFML_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that the linker never has a copy built for a wider instruction set to choose.
#define RDFML_INLINE inline __attribute__((always_inline))
#endif

namespace rdfml {

using BFloat16 = c10::BFloat16;
using Half = c10::Half;

enum class DType { Float, Double, Half, BFloat16 };

// The type that arithmetic on T is done in.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls f with a value of the C++ type that dtype stands for.
template <class F>
void dispatch(DType dtype, F&& f) {
  switch (dtype) {
    case DType::Float:
      return f(float{});
    case DType::Double:
      return f(double{});
    case DType::Half:
      return f(Half{});
    case DType::BFloat16:
      return f(BFloat16{});
  }
}

template <class F>
void dispatch(bool flag, F&& f) {
  flag ? f(std::true_type{}) : f(std::false_type{});
}

// A short array whose type is known only at run time, such as a layer's running statistics.
struct AnyArray {
  const void* data;
  DType dtype;

  RDFML_INLINE double operator[](int64_t i) const {
    if (dtype == DType::Float) return static_cast<const float*>(data)[i];
    if (dtype == DType::Double) return static_cast<const double*>(data)[i];
    if (dtype == DType::Half) return static_cast<float>(static_cast<const Half*>(data)[i]);
    return static_cast<float>(static_cast<const BFloat16*>(data)[i]);
  }
};

// What a kernel may ask of its caller.
class Context {
 public:
  // Uninitialised memory on the kernel's device, valid until the op returns.
  template <class T>
  __attribute__((always_inline)) T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  void* stream = nullptr;

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

// Runs the kernel that Args describes. The CPU and the CUDA library each define their own.
template <class Args>
void launch(const Args& args, Context& context);

RDFML_INLINE int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}
RDFML_INLINE int64_t lesser(int64_t a, int64_t b) {
  return a < b ? a : b;
}
RDFML_INLINE int64_t greater(int64_t a, int64_t b) {
  return a > b ? a : b;
}

}  // namespace rdfml
