#include "common/winograd.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

WinogradShape shape_of(const Tensor& x, int64_t outputs, int64_t mode) {
  const DType dtype = dtype_of(x);
  const ImageShape in = image_shape(x);
  require(dtype == DType::Float || dtype == DType::BFloat16, "x must be float32 or bfloat16");
  require(outputs > 0 && outputs % kWinogradChannels == 0 && in.channels % kWinogradChannels == 0,
          "channels must be multiples of 32");
  require(mode >= 0 && mode <= 2, "resample must be 0, 1 or 2");
  const auto resample = static_cast<Resample>(mode);
  const auto side = [&](int64_t size) {
    return resample == Resample::Up ? 2 * size : resample == Resample::Down ? size / 2 : size;
  };
  return {dtype, resample, in, {in.batch, side(in.height), side(in.width), outputs}};
}

Tensor winograd(const Tensor& x, const Tensor& weight, std::optional<Tensor> bias,
                int64_t resample) {
  Call call(x);
  require(weight.dim() == 4, "weight must be (3, 3, inputs, outputs)");
  const WinogradShape shape = shape_of(x, weight.size(3), resample);
  const auto floats = [&](const Tensor& tensor, const Sizes& sizes) {
    return static_cast<const float*>(call.read(tensor, sizes, ScalarType::Float));
  };
  Tensor y = call.empty_image(shape.out, x.scalar_type());
  launch(WinogradConv{shape, call.read_image(x, shape.in, x.scalar_type()),
                      floats(weight, {3, 3, shape.in.channels, shape.out.channels}),
                      bias ? floats(*bias, {shape.out.channels}) : nullptr, y.data_ptr()},
         call);
  return y;
}

Tensor winograd_weight_grad(const Tensor& x, const Tensor& grad_y, int64_t resample) {
  Call call(x);
  const WinogradShape shape = shape_of(x, image_shape(grad_y).channels, resample);
  Tensor grad = call.empty({3, 3, shape.in.channels, shape.out.channels}, ScalarType::Float);
  launch(WinogradWeightGrad{shape, call.read_image(x, shape.in, x.scalar_type()),
                            call.read_image(grad_y, shape.out, x.scalar_type()),
                            static_cast<float*>(grad.data_ptr())},
         call);
  return grad;
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("winograd", TORCH_BOX(&winograd));
  m.impl("winograd_weight_grad", TORCH_BOX(&winograd_weight_grad));
}

}  // namespace rdfml
