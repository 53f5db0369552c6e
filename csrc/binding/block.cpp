#include "common/block.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

struct Layout {
  ImageShape shape;
  Sizes strides, pooled_sizes, pooled_strides;

  explicit Layout(const Tensor& x)
      : shape(image_shape(x)),
        strides(channels_last_strides(sizes_of(x))),
        pooled_sizes{shape.batch, shape.channels, shape.height / 2, shape.width / 2},
        pooled_strides(channels_last_strides(pooled_sizes)) {
    require(shape.height > 1 && shape.width > 1, "x is too small for 2x2 pooling");
  }

  const void* read_pooled(Call& call, const Tensor& tensor, ScalarType type) const {
    return call.read(tensor, pooled_sizes, type, pooled_strides);
  }
  const uint8_t* read_winner(Call& call, const Tensor& winner) const {
    return static_cast<const uint8_t*>(read_pooled(call, winner, ScalarType::Byte));
  }
};

std::tuple<Tensor, Tensor, Tensor> block(const Tensor& x, const Tensor& affine, bool with_stats) {
  Call call(x);
  const Layout layout(x);
  const int64_t channels = layout.shape.channels;
  Tensor y = call.empty(layout.pooled_sizes, x.scalar_type(), layout.pooled_strides);
  Tensor winner = call.empty(layout.pooled_sizes, ScalarType::Byte, layout.pooled_strides);
  Tensor stats = call.empty({2, with_stats ? channels : 0}, ScalarType::Double);
  launch(BlockForward{dtype_of(x), layout.shape, call.read(x, layout.strides),
                      call.read(affine, {2, channels}, acc_type(x)), y.data_ptr(),
                      static_cast<uint8_t*>(winner.data_ptr()),
                      with_stats ? static_cast<double*>(stats.data_ptr()) : nullptr},
         call);
  return {y, winner, stats};
}

Tensor block_reduce(const Tensor& grad_y, const Tensor& winner, const Tensor& x,
                    const Tensor& centre) {
  Call call(x);
  const Layout layout(x);
  Tensor sums = call.empty({2, layout.shape.channels}, ScalarType::Double);
  launch(BlockReduce{dtype_of(x), layout.shape, layout.read_pooled(call, grad_y, x.scalar_type()),
                     layout.read_winner(call, winner), call.read(x, layout.strides),
                     call.read(centre, {layout.shape.channels}, acc_type(x)),
                     static_cast<double*>(sums.data_ptr())},
         call);
  return sums;
}

// Without stats, only the shape and dtype of x are used.
Tensor block_backward(const Tensor& grad_y, const Tensor& winner, const Tensor& affine,
                      const Tensor& x, std::optional<Tensor> stats,
                      std::optional<Tensor> grad_stats) {
  Call call(x);
  const Layout layout(x);
  const int64_t channels = layout.shape.channels;
  require(stats.has_value() == grad_stats.has_value(), "stats and grad_stats go together");
  Tensor grad_x = call.empty(sizes_of(x), x.scalar_type(), layout.strides);
  launch(
      BlockBackward{dtype_of(x), layout.shape, layout.read_pooled(call, grad_y, x.scalar_type()),
                    layout.read_winner(call, winner), call.read(affine, {2, channels}, acc_type(x)),
                    stats ? call.read(x, layout.strides) : nullptr,
                    stats ? call.read_stats(*stats, channels) : nullptr,
                    stats ? call.read_stats(*grad_stats, channels) : nullptr, grad_x.data_ptr()},
      call);
  return grad_x;
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("block", TORCH_BOX(&block));
  m.impl("block_reduce", TORCH_BOX(&block_reduce));
  m.impl("block_backward", TORCH_BOX(&block_backward));
}

}  // namespace rdfml
