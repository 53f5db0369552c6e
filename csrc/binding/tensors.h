// From torch's tensors to the kernels' pointers. This folder is compiled once for each device.
//
// The Python functions explain users' mistakes. The checks here make sure that a raw call to
// torch.ops.rdfml cannot read or write out of bounds.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "common/image.h"

#ifdef USE_CUDA
#define RDFML_IMPLEMENT(library) STABLE_TORCH_LIBRARY_IMPL(rdfml, CUDA, library)
#else
#define RDFML_IMPLEMENT(library) STABLE_TORCH_LIBRARY_IMPL(rdfml, CPU, library)
#endif

namespace rdfml {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

// Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

DType dtype_of(const Tensor& tensor);
ScalarType acc_type(const Tensor& tensor);
Sizes sizes_of(const Tensor& tensor);

Sizes contiguous_strides(const Sizes& sizes);
Sizes channels_last_strides(const Sizes& sizes);
bool has_strides(const Tensor& tensor, const Sizes& strides);
// Channels-last strides if that is how the tensor lies, and otherwise contiguous ones.
Sizes dense_strides(const Tensor& tensor);
ImageShape image_shape(const Tensor& tensor);

// An empty tensor stands for an output that was not asked for.
template <class T = void>
T* data_or_null(const Tensor& tensor) {
  return tensor.numel() > 0 ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

// One call of an op: its device, stream, outputs and temporaries.
class Call final : public Context {
 public:
  explicit Call(const Tensor& first);

  Tensor empty(const Sizes& sizes, ScalarType type, const Sizes& strides) const;
  Tensor empty(const Sizes& sizes, ScalarType type) const;
  Tensor empty_image(const ImageShape& shape, ScalarType type) const;  // channels-last

  // The data of an input with these strides, copied only if it has others.
  const void* read(const Tensor& tensor, const Sizes& strides);
  // The same, after checking the input's shape and type.
  const void* read(const Tensor& tensor, const Sizes& sizes, ScalarType type, const Sizes& strides);
  const void* read(const Tensor& tensor, const Sizes& sizes, ScalarType type);
  const void* read_image(const Tensor& tensor, const ImageShape& shape, ScalarType type);
  const double* read_stats(const Tensor& tensor, int64_t channels);
  void require_device(const Tensor& tensor) const;

 private:
  void* allocate(int64_t bytes) override;

  int32_t device_type_, device_index_;
  std::vector<Tensor> temporaries_;
#ifdef USE_CUDA
  torch::stable::accelerator::DeviceGuard guard_;
#endif
};

}  // namespace rdfml
