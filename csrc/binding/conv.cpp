#include "common/conv.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

enum Algorithm { kDirect, kDepthwise, kStemGradient, kWideWinograd };  // as in ops/conv.py

const float* read_floats(Call& call, const Tensor& image, const ImageShape& shape) {
  return static_cast<const float*>(call.read_image(image, shape, ScalarType::Float));
}

void require_wide(const ImageShape& in, const ImageShape& out) {
  require(in.channels % kWideWinogradChannels == 0 && out.channels % kWideWinogradChannels == 0,
          "channels must be multiples of 16");
}

// `height` and `width` are the result's.
Tensor conv(const Tensor& x, const Tensor& weight, std::optional<Tensor> bias, int64_t stride,
            int64_t top, int64_t left, int64_t height, int64_t width, bool transposed,
            int64_t algorithm) {
  Call call(x);
  const ImageShape in = image_shape(x), kernel = image_shape(weight);
  require(stride > 0 && top >= 0 && left >= 0 && height > 0 && width > 0, "a size is out of range");
  const bool depthwise = algorithm == kDepthwise;
  const int64_t outputs = depthwise ? in.channels : weight.size(transposed ? 1 : 0);
  const ImageShape out{in.batch, height, width, outputs};
  const Sizes sizes{transposed ? in.channels : outputs,
                    depthwise ? 1 : (transposed ? outputs : in.channels), kernel.height,
                    kernel.width};
  const Sizes strides = depthwise ? contiguous_strides(sizes) : dense_strides(weight);
  const auto* data =
      static_cast<const float*>(call.read(weight, sizes, ScalarType::Float, strides));
  const Filters filters{data,
                        data + weight.numel(),
                        kernel.height,
                        kernel.width,
                        strides[3],
                        strides[transposed ? 0 : 1],
                        strides[transposed ? 1 : 0]};
  const void* shift = bias ? call.read(*bias, {outputs}, ScalarType::Float) : nullptr;
  Tensor y = call.empty_image(out, ScalarType::Float);
  const Conv args{in,
                  out,
                  stride,
                  top,
                  left,
                  transposed,
                  read_floats(call, x, in),
                  filters,
                  static_cast<const float*>(shift),
                  data_or_null<float>(y)};
  switch (algorithm) {
    case kDirect:
      launch(DirectConv{args}, call);
      return y;
    case kDepthwise:
      launch(DepthwiseConv{args}, call);
      return y;
    case kStemGradient:
      require(transposed && !bias, "a stem's gradient is transposed, and has no bias");
      launch(StemGradient{args}, call);
      return y;
    case kWideWinograd:
      require(kernel.height == 3 && kernel.width == 3 && stride == 1 && top == 1 && left == 1,
              "Winograd takes 3x3 filters, with stride and padding 1");
      require_wide(in, out);
      launch(WideWinograd{args}, call);
      return y;
  }
  throw std::invalid_argument("there is no such algorithm");
}

Tensor wide_winograd_weight_grad(const Tensor& x, const Tensor& grad_y) {
  Call call(x);
  const ImageShape in = image_shape(x);
  const ImageShape out{in.batch, in.height, in.width, image_shape(grad_y).channels};
  require_wide(in, out);
  Tensor grad = call.empty_image({out.channels, 3, 3, in.channels}, ScalarType::Float);
  launch(WideWinogradWeightGrad{in, out, read_floats(call, x, in), read_floats(call, grad_y, out),
                                data_or_null<float>(grad)},
         call);
  return grad;
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("conv", TORCH_BOX(&conv));
  m.impl("wide_winograd_weight_grad", TORCH_BOX(&wide_winograd_weight_grad));
}

}  // namespace rdfml
