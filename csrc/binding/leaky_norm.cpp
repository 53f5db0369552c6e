#include "common/leaky_norm.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

LeakyNormInput read_input(Call& call, const Tensor& x, const Tensor& table, double leak) {
  const ChannelShape shape = image_shape(x).by_channel();
  return {dtype_of(x),
          shape.count(),
          shape.channels,
          call.read(x, channels_last_strides(sizes_of(x))),
          call.read(table, {4, shape.channels}, acc_type(x)),
          leak};
}

Tensor leaky_norm(const Tensor& x, const Tensor& table, double leak) {
  Call call(x);
  const LeakyNormInput input = read_input(call, x, table, leak);
  Tensor y = call.empty(sizes_of(x), x.scalar_type(), channels_last_strides(sizes_of(x)));
  launch(LeakyNorm{input, y.data_ptr()}, call);
  return y;
}

std::tuple<Tensor, Tensor> leaky_norm_backward(const Tensor& grad_y, const Tensor& x,
                                               const Tensor& table, double leak) {
  Call call(x);
  const LeakyNormInput input = read_input(call, x, table, leak);
  const Sizes sizes = sizes_of(x), strides = channels_last_strides(sizes);
  Tensor grad_x = call.empty(sizes, x.scalar_type(), strides);
  Tensor sums = call.empty({2, input.channels}, ScalarType::Double);
  launch(LeakyNormBackward{input, call.read(grad_y, sizes, x.scalar_type(), strides),
                           grad_x.data_ptr(), static_cast<double*>(sums.data_ptr())},
         call);
  return {grad_x, sums};
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("leaky_norm", TORCH_BOX(&leaky_norm));
  m.impl("leaky_norm_backward", TORCH_BOX(&leaky_norm_backward));
}

}  // namespace rdfml
