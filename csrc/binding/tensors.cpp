#include "binding/tensors.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace rdfml {
namespace {

// First touching a large fresh buffer costs more in 4 kB page faults than any kernel here costs in
// arithmetic. Huge pages take 512 times fewer. Below 32 MB too glibc gives pages back between the
// steps of a network such as ResNet-50. Smaller buffers than these hold too few whole huge pages.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#if defined(MADV_HUGEPAGE) && !defined(USE_CUDA)
  constexpr uintptr_t kPage = 2 << 20, kLeast = 4 << 20;
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t first = (begin + kPage - 1) / kPage * kPage;
  const uintptr_t last = (begin + tensor.numel() * tensor.element_size()) / kPage * kPage;
  if (first + kLeast < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

Sizes nchw(const ImageShape& shape) {
  return {shape.batch, shape.channels, shape.height, shape.width};
}

int32_t device_type_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

int32_t shim_type(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return aoti_torch_dtype_float32();
    case ScalarType::Double:
      return aoti_torch_dtype_float64();
    case ScalarType::Half:
      return aoti_torch_dtype_float16();
    case ScalarType::BFloat16:
      return aoti_torch_dtype_bfloat16();
    case ScalarType::Long:
      return aoti_torch_dtype_int64();
    case ScalarType::Bool:
      return aoti_torch_dtype_bool();
    case ScalarType::Byte:
      return aoti_torch_dtype_uint8();
    default:
      throw std::invalid_argument("unsupported dtype");
  }
}

}  // namespace

DType dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return DType::Float;
    case ScalarType::Double:
      return DType::Double;
    case ScalarType::Half:
      return DType::Half;
    case ScalarType::BFloat16:
      return DType::BFloat16;
    default:
      throw std::invalid_argument("expected float16, bfloat16, float32 or float64");
  }
}

ScalarType acc_type(const Tensor& tensor) {
  return dtype_of(tensor) == DType::Double ? ScalarType::Double : ScalarType::Float;
}

Sizes sizes_of(const Tensor& tensor) {
  return tensor.sizes().vec();
}

Sizes contiguous_strides(const Sizes& sizes) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0; stride *= greater(sizes[i], 1)) strides[i] = stride;
  return strides;
}

Sizes channels_last_strides(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  int64_t stride = greater(sizes[1], 1);
  for (size_t i = sizes.size(); i-- > 2; stride *= greater(sizes[i], 1)) strides[i] = stride;
  strides[0] = stride;
  return strides;
}

bool has_strides(const Tensor& tensor, const Sizes& strides) {
  const auto sizes = tensor.sizes(), actual = tensor.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && actual[i] != strides[i]) return false;
  }
  return true;
}

Sizes dense_strides(const Tensor& tensor) {
  const Sizes sizes = sizes_of(tensor);
  if (sizes.size() > 2 && !tensor.is_contiguous()) {
    if (Sizes strides = channels_last_strides(sizes); has_strides(tensor, strides)) return strides;
  }
  return contiguous_strides(sizes);
}

ImageShape image_shape(const Tensor& tensor) {
  require(tensor.dim() == 4 && tensor.numel() > 0, "expected a non-empty (N, C, H, W) tensor");
  return {tensor.size(0), tensor.size(2), tensor.size(3), tensor.size(1)};
}

Call::Call(const Tensor& first)
    : device_type_(device_type_of(first)),
      device_index_(first.get_device_index())
#ifdef USE_CUDA
      ,
      guard_(device_index_)
#endif
{
#ifdef USE_CUDA
  require(first.is_cuda(), "all tensors must be on one device");
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index_, &stream));
#endif
}

Tensor Call::empty(const Sizes& sizes, ScalarType type, const Sizes& strides) const {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                  shim_type(type), device_type_, device_index_,
                                                  &handle));
  Tensor tensor(handle);
  prefer_huge_pages(tensor);
  return tensor;
}

Tensor Call::empty(const Sizes& sizes, ScalarType type) const {
  return empty(sizes, type, contiguous_strides(sizes));
}

Tensor Call::empty_image(const ImageShape& shape, ScalarType type) const {
  return empty(nchw(shape), type, channels_last_strides(nchw(shape)));
}

void Call::require_device(const Tensor& tensor) const {
  require(device_type_of(tensor) == device_type_ && tensor.get_device_index() == device_index_,
          "all tensors must be on one device");
}

const void* Call::read(const Tensor& tensor, const Sizes& strides) {
  require_device(tensor);
  if (has_strides(tensor, strides)) return tensor.const_data_ptr();
  Tensor& copy = temporaries_.emplace_back(empty(sizes_of(tensor), tensor.scalar_type(), strides));
  torch::stable::copy_(copy, tensor);
  return copy.const_data_ptr();
}

const void* Call::read(const Tensor& tensor, const Sizes& sizes, ScalarType type,
                       const Sizes& strides) {
  require(sizes_of(tensor) == sizes, "the shapes of the arguments do not fit together");
  require(tensor.scalar_type() == type, "the dtypes of the arguments do not fit together");
  return read(tensor, strides);
}

const void* Call::read(const Tensor& tensor, const Sizes& sizes, ScalarType type) {
  return read(tensor, sizes, type, contiguous_strides(sizes));
}

const void* Call::read_image(const Tensor& tensor, const ImageShape& shape, ScalarType type) {
  return read(tensor, nchw(shape), type, channels_last_strides(nchw(shape)));
}

const double* Call::read_stats(const Tensor& tensor, int64_t channels) {
  return static_cast<const double*>(read(tensor, {2, channels}, ScalarType::Double));
}

void* Call::allocate(int64_t bytes) {
  return temporaries_.emplace_back(empty({bytes}, ScalarType::Byte)).data_ptr();
}

}  // namespace rdfml
