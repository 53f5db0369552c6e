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

// In contiguous images, each plane is a channel of its own. Channels-last ones have their own
// kernels.
template <class PerSample, class Arguments>
void launch_per_sample(Arguments arguments, int64_t samples, Call& call) {
  ChannelShape& shape = arguments.shape;
  if (shape.inner > 1) {
    shape = {1, samples * shape.channels, shape.inner};
    return launch(arguments, call);
  }
  shape.outer /= samples;
  launch(PerSample{arguments, samples}, call);
}

Tensor sample_moments(const Tensor& x) {
  Call call(x);
  const Sizes strides = checked_strides(x);
  Tensor stats = call.empty({2, x.size(0) * x.size(1)}, ScalarType::Double);
  const Moments arguments{dtype_of(x), channel_shape(x, strides), call.read(x, strides),
                          static_cast<double*>(stats.data_ptr())};
  launch_per_sample<SampleMoments>(arguments, x.size(0), call);
  return stats;
}

Tensor sample_moments_backward(const Tensor& x, const Tensor& stats, const Tensor& grad_stats) {
  Call call(x);
  const Sizes strides = checked_strides(x);
  const int64_t planes = x.size(0) * x.size(1);
  Tensor grad_x = call.empty(sizes_of(x), x.scalar_type(), strides);
  const MomentsBackward arguments{dtype_of(x),
                                  channel_shape(x, strides),
                                  call.read(x, strides),
                                  call.read_stats(stats, planes),
                                  call.read_stats(grad_stats, planes),
                                  AnyArray{},
                                  grad_x.data_ptr()};
  launch_per_sample<SampleMomentsBackward>(arguments, x.size(0), call);
  return grad_x;
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("moments", TORCH_BOX(&moments));
  m.impl("sample_moments", TORCH_BOX(&sample_moments));
  m.impl("sample_moments_backward", TORCH_BOX(&sample_moments_backward));
  m.impl("bn_stat_loss", TORCH_BOX(&bn_stat_loss));
  m.impl("moments_backward", TORCH_BOX(&moments_backward));
}

}  // namespace rdfml
