#include "common/pgd.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

using Values = std::optional<Tensor>;

// `values` broadcasts to `sizes`, and varies along their first two dimensions at most.
Setting read_setting(Call& call, const Sizes& sizes, double value, const Values& values) {
  if (!values) return {value, {}, 0, 0};
  call.require_device(*values);
  const int64_t missing = static_cast<int64_t>(sizes.size()) - values->dim();
  require(missing >= 0, "a setting has more dimensions than adv");
  int64_t strides[2] = {};
  for (int64_t own = 0; own < values->dim(); ++own) {
    if (values->size(own) == 1) continue;
    const int64_t dim = own + missing;
    require(dim < 2 && values->size(own) == sizes[dim], "a setting's shape does not fit adv");
    strides[dim] = values->stride(own);
  }
  return {0, {values->const_data_ptr(), dtype_of(*values)}, strides[0], strides[1]};
}

// Only on the CPU, where reading the values costs no wait.
void check_settings(const PgdStep& a) {
  const bool by_sample = a.step_size.sample_stride || a.eps.sample_stride || a.low.sample_stride ||
                         a.high.sample_stride;
  for (int64_t sample = 0; sample < (by_sample ? a.samples : 1); ++sample) {
    for (int64_t channel = 0; channel < a.channels; ++channel) {
      const auto [step_size, eps, low, high] = a.limits<double>(sample, channel);
      require(step_size >= 0 && std::isfinite(step_size),
              "step_size must be finite and at least 0");
      require(eps >= 0, "eps must be at least 0");
      require(low <= high, "bounds must be (low, high) with low <= high");
    }
  }
}

// Arguments of a step that writes to `out`, whose strides the inputs are brought to.
PgdStep prepare(Call& call, const Tensor& out, const Sizes& strides, const Tensor& adv,
                const Tensor& clean, const Tensor& grad, bool l2, const Limits<double>& numbers,
                const Limits<const Values&>& tensors) {
  const Sizes sizes = sizes_of(out);
  const auto read = [&](const Tensor& t) {
    return call.read(t, sizes, out.scalar_type(), strides);
  };
  const int64_t samples = sizes.empty() ? 1 : sizes[0], size = samples ? out.numel() / samples : 0;
  PgdStep a{dtype_of(out),
            samples,
            size,
            1,
            size,
            read(adv),
            read(clean),
            read(grad),
            out.data_ptr(),
            read_setting(call, sizes, numbers.step_size, tensors.step_size),
            read_setting(call, sizes, numbers.eps, tensors.eps),
            read_setting(call, sizes, numbers.low, tensors.low),
            read_setting(call, sizes, numbers.high, tensors.high),
            l2};
  const bool steps_by_channel = a.step_size.channel_stride || a.eps.channel_stride;
  require(!(l2 && steps_by_channel), "under l2, step_size and eps may vary only by sample");
  if (steps_by_channel || a.low.channel_stride || a.high.channel_stride) {
    a.channels = sizes[1];
    a.run = strides[1];
  }
  if (!a.uniform() && size > 0 && out.is_cpu()) check_settings(a);
  return a;
}

Tensor pgd_step(const Tensor& adv, const Tensor& clean, const Tensor& grad, double step_size,
                double eps, bool l2, double low, double high, Values step_sizes, Values radii,
                Values lows, Values highs) {
  Call call(adv);
  const Sizes strides = dense_strides(adv);
  Tensor out = call.empty(sizes_of(adv), adv.scalar_type(), strides);
  launch(prepare(call, out, strides, adv, clean, grad, l2, {step_size, eps, low, high},
                 {step_sizes, radii, lows, highs}),
         call);
  return out;
}

void pgd_step_into(Tensor out, const Tensor& adv, const Tensor& clean, const Tensor& grad,
                   double step_size, double eps, bool l2, double low, double high,
                   Values step_sizes, Values radii, Values lows, Values highs) {
  Call call(out);
  const Sizes strides = dense_strides(out);
  PgdStep args = prepare(call, out, strides, adv, clean, grad, l2, {step_size, eps, low, high},
                         {step_sizes, radii, lows, highs});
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
