#include "common/bn_stats.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

ChannelShape channel_shape(const Tensor& x, const Sizes& strides) {
  const int64_t channels = x.size(1), inner = strides[1];
  return {x.numel() / (channels * inner), channels, inner};
}

Sizes checked_strides(const Tensor& x) {
  require(x.dim() >= 2 && x.numel() > 0, "x must be a non-empty (N, C, *) tensor");
  return dense_strides(x);
}

Tensor moments(const Tensor& x) {
  Call call(x);
  const Sizes strides = checked_strides(x);
  Tensor stats = call.empty({2, x.size(1)}, ScalarType::Double);
  launch(Moments{dtype_of(x), channel_shape(x, strides), call.read(x, strides),
                 static_cast<double*>(stats.data_ptr())},
         call);
  return stats;
}

std::tuple<Tensor, Tensor, Tensor> bn_stat_loss(const Tensor& x, const Tensor& running_mean,
                                                const Tensor& running_var, bool squared) {
  Call call(x);
  Tensor stats = moments(x);
  const int64_t channels = x.size(1);
  const auto target = [&](const Tensor& t) {
    return AnyArray{call.read(t, {channels}, t.scalar_type()), dtype_of(t)};
  };
  Tensor loss = call.empty({}, acc_type(x));
  Tensor grad_stats = call.empty({2, channels}, ScalarType::Double);
  launch(StatGap{dtype_of(loss), channels, call.read_stats(stats, channels), target(running_mean),
                 target(running_var), loss.data_ptr(), static_cast<double*>(grad_stats.data_ptr()),
                 squared},
         call);
  return {loss, stats, grad_stats};
}

Tensor moments_backward(const Tensor& x, const Tensor& stats, const Tensor& grad_stats,
                        std::optional<Tensor> factor) {
  Call call(x);
  const Sizes strides = checked_strides(x);
  AnyArray scale{};
  if (factor) scale = {call.read(*factor, {}, factor->scalar_type()), dtype_of(*factor)};
  Tensor grad_x = call.empty(sizes_of(x), x.scalar_type(), strides);
  launch(MomentsBackward{dtype_of(x), channel_shape(x, strides), call.read(x, strides),
                         call.read_stats(stats, x.size(1)), call.read_stats(grad_stats, x.size(1)),
                         scale, grad_x.data_ptr()},
         call);
  return grad_x;
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("moments", TORCH_BOX(&moments));
  m.impl("bn_stat_loss", TORCH_BOX(&bn_stat_loss));
  m.impl("moments_backward", TORCH_BOX(&moments_backward));
}

}  // namespace rdfml
