#include "common/thin_conv.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

Tensor thin_conv(const Tensor& x, const Tensor& weight) {
  Call call(x);
  const ImageShape shape = image_shape(x);
  require(weight.dim() == 4 && weight.size(0) > 0 && weight.size(0) <= kThinChannels,
          "weight must have 1 to 3 output channels");
  const int64_t outputs = weight.size(0);
  const Sizes sizes{shape.batch, outputs, shape.height, shape.width};
  Tensor y = call.empty(sizes, x.scalar_type(), channels_last_strides(sizes));
  launch(
      ThinConv{dtype_of(x), shape, outputs, call.read(x, channels_last_strides(sizes_of(x))),
               call.read(weight, {outputs, shape.channels, 3, 3}, x.scalar_type()), y.data_ptr()},
      call);
  return y;
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("thin_conv", TORCH_BOX(&thin_conv));
}

}  // namespace rdfml
