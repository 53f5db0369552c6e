#include "common/pgd.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

// Arguments of a step that writes to `out`, whose strides the inputs are brought to.
PgdStep prepare(Call& call, const Tensor& out, const Sizes& strides, const Tensor& adv,
                const Tensor& clean, const Tensor& grad, double step_size, double eps, bool l2,
                double low, double high) {
  const Sizes sizes = sizes_of(out);
  const auto read = [&](const Tensor& t) {
    return call.read(t, sizes, out.scalar_type(), strides);
  };
  const int64_t samples = sizes.empty() ? 1 : sizes[0];
  return {dtype_of(out),
          samples,
          samples ? out.numel() / samples : 0,
          read(adv),
          read(clean),
          read(grad),
          out.data_ptr(),
          step_size,
          eps,
          low,
          high,
          l2};
}

Tensor pgd_step(const Tensor& adv, const Tensor& clean, const Tensor& grad, double step_size,
                double eps, bool l2, double low, double high) {
  Call call(adv);
  const Sizes strides = dense_strides(adv);
  Tensor out = call.empty(sizes_of(adv), adv.scalar_type(), strides);
  launch(prepare(call, out, strides, adv, clean, grad, step_size, eps, l2, low, high), call);
  return out;
}

void pgd_step_into(Tensor out, const Tensor& adv, const Tensor& clean, const Tensor& grad,
                   double step_size, double eps, bool l2, double low, double high) {
  Call call(out);
  const Sizes strides = dense_strides(out);
  PgdStep args = prepare(call, out, strides, adv, clean, grad, step_size, eps, l2, low, high);
  const int64_t bytes = out.numel() * out.element_size();
  const auto straddles = [&](const void* input) {
    const int64_t distance =
        reinterpret_cast<intptr_t>(input) - reinterpret_cast<intptr_t>(args.out);
    return distance != 0 && std::abs(distance) < bytes;
  };
  if (has_strides(out, strides) && !straddles(args.adv) && !straddles(args.clean) &&
      !straddles(args.grad)) {
    return launch(args, call);
  }
  const Tensor result = call.empty(sizes_of(out), out.scalar_type(), strides);
  args.out = result.data_ptr();
  launch(args, call);
  torch::stable::copy_(out, result);
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("pgd_step", TORCH_BOX(&pgd_step));
  m.impl("pgd_step_into", TORCH_BOX(&pgd_step_into));
}

}  // namespace rdfml
