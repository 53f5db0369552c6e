#include "common/norm_act.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

using Optional = std::optional<Tensor>;

NormActLayer layer_of(DType dtype, const ImageShape& in, double slope, double cap, int64_t window,
                      int64_t padding, int64_t swish, bool average) {
  require(window >= 1 && window <= 3 && padding >= 0 && 2 * padding < window,
          "the window's size must be 1 to 3, and its padding less than half of that");
  require(lesser(in.height, in.width) >= greater(1, window - 2 * padding),
          "the input is smaller than the window");
  require(average ? window == 2 && padding == 0 : !swish || window == 1,
          "averages are of 2x2 windows, and no maximum follows a swish");
  const Pooling pool{static_cast<int>(window), static_cast<int>(padding)};
  const ImageShape out{in.batch, pool.side(in.height), pool.side(in.width), in.channels};
  return {dtype, in, out, pool, slope, cap, static_cast<Swish>(swish), average};
}

// y, the codes, the table and the moments. What was not asked for is empty.
// With `into`, y is written there and not returned. Without pooling, that may be x or the residual.
std::tuple<Tensor, Tensor, Tensor, Tensor> norm_act(
    const Tensor& x, Optional residual, Optional weight, Optional bias, Optional running_mean,
    Optional running_var, bool training, double momentum, double eps, double slope, double cap,
    int64_t window, int64_t padding, int64_t swish, bool average, bool with_codes, bool with_stats,
    Optional into) {
  Call call(x);
  const NormActLayer layer =
      layer_of(dtype_of(x), image_shape(x), slope, cap, window, padding, swish, average);
  const ScalarType type = x.scalar_type(), acc = acc_type(x);
  const int64_t channels = layer.in.channels;
  require(running_mean.has_value() == running_var.has_value() && (training || running_mean),
          "the running mean and variance go together, and are needed outside training");
  require(!(swish || average) || !(residual || with_codes),
          "swishes and averages take no residual, and have no codes");
  const auto per_channel = [&](const Optional& tensor) {
    return tensor ? call.read(*tensor, {channels}, acc) : nullptr;
  };
  const auto running = [&](const Optional& tensor) {
    require(!tensor || tensor->is_contiguous(), "running statistics must be contiguous");
    return const_cast<void*>(per_channel(tensor));
  };
  require(!into || call.read_image(*into, layer.out, type) == into->data_ptr(),
          "into is not channels-last");
  Tensor y = call.empty_image(into ? ImageShape{} : layer.out, type);
  Tensor table = call.empty({kNormFields, channels}, acc);
  Tensor codes = call.empty_image(with_codes ? layer.out : ImageShape{}, ScalarType::Byte);
  Tensor stats = call.empty({2, training || with_stats ? channels : 0}, ScalarType::Double);
  const void* input = call.read_image(x, layer.in, type);
  double* moments = data_or_null<double>(stats);
  if (training) launch(Moments{layer.dtype, layer.in.by_channel(), input, moments}, call);
  launch(
      NormAct{layer, input, residual ? call.read_image(*residual, layer.in, type) : nullptr,
              per_channel(weight), per_channel(bias), running(running_mean), running(running_var),
              training ? moments : nullptr, momentum, eps, into.value_or(y).data_ptr(),
              table.data_ptr(), data_or_null<uint8_t>(codes), training ? nullptr : moments},
      call);
  return {y, codes, table, stats};
}

// The gradients of x, of the residual, and of the weight and bias as two rows.
// With `into`, the gradient of x is written there and not returned. Without pooling, that may be
// grad_y itself.
std::tuple<Tensor, Tensor, Tensor> norm_act_backward(
    const Tensor& grad_y, Optional codes, const Tensor& table, Optional x, Optional stats,
    Optional grad_stats, int64_t height, int64_t width, bool training, double slope, double cap,
    int64_t window, int64_t padding, int64_t swish, bool average, bool for_x, bool for_residual,
    bool for_affine, Optional into) {
  Call call(grad_y);
  const ImageShape out = image_shape(grad_y), in{out.batch, height, width, out.channels};
  const NormActLayer layer =
      layer_of(dtype_of(grad_y), in, slope, cap, window, padding, swish, average);
  const ScalarType type = grad_y.scalar_type(), acc = acc_type(grad_y);
  require(swish || average ? x && !codes : codes || !layer.pool.active(),
          "swishes and averages need x and no codes, and max-pooling needs its codes");
  require(!(training || grad_stats) || (x && stats), "the moments' gradient needs x and stats");
  require(!for_affine || x, "the weight's gradient needs x");
  const auto moments = [&](const Optional& tensor) {
    return tensor ? call.read_stats(*tensor, in.channels) : nullptr;
  };
  require(!into || call.read_image(*into, in, type) == into->data_ptr(),
          "into is not channels-last");
  Tensor grad_x = call.empty_image(for_x && !into ? in : ImageShape{}, type);
  Tensor grad_residual = call.empty_image(for_residual ? in : ImageShape{}, type);
  Tensor grad_affine = call.empty({2, training || for_affine ? in.channels : 0}, acc);
  const void* bytes = codes ? call.read_image(*codes, layer.out, ScalarType::Byte) : nullptr;
  launch(NormActBackward{layer, call.read_image(grad_y, layer.out, type),
                         x ? call.read_image(*x, in, type) : nullptr,
                         call.read(table, {kNormFields, in.channels}, acc),
                         static_cast<const uint8_t*>(bytes), moments(stats), moments(grad_stats),
                         training, data_or_null(into.value_or(grad_x)), data_or_null(grad_residual),
                         data_or_null(grad_affine)},
         call);
  return {grad_x, grad_residual, grad_affine};
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("norm_act", TORCH_BOX(&norm_act));
  m.impl("norm_act_backward", TORCH_BOX(&norm_act_backward));
}

}  // namespace rdfml
