// One step of projected gradient ascent. In the templates, V is a scalar or a CPU vector of A.
#pragma once

#include "common/core.h"

namespace rdfml {

// One number for the whole batch or, if `values` has data, one for each sample and channel.
struct Setting {
  double value;
  AnyArray values;
  int64_t sample_stride, channel_stride;

  RDFML_INLINE double at(int64_t sample, int64_t channel) const {
    return values.data ? values[sample * sample_stride + channel * channel_stride] : value;
  }
};

template <class V>
struct Limits {
  V step_size, eps, low, high;
};

// All four arrays share one dense layout, samples outermost. `out` may be any of the inputs.
struct PgdStep {
  DType dtype;
  int64_t samples, sample_size;
  // Element i of a sample has the settings of channel i / run % channels. Where no setting differs
  // between channels, a whole sample is one channel.
  int64_t channels, run;
  const void *adv, *clean, *grad;
  void* out;
  Setting step_size, eps, low, high;  // Under l2, the first two are those of channel 0.
  bool l2;

  RDFML_INLINE bool uniform() const {
    return !(step_size.values.data || eps.values.data || low.values.data || high.values.data);
  }

  template <class A>
  RDFML_INLINE Limits<A> limits(int64_t sample, int64_t channel) const {
    return {static_cast<A>(step_size.at(sample, channel)), static_cast<A>(eps.at(sample, channel)),
            static_cast<A>(low.at(sample, channel)), static_cast<A>(high.at(sample, channel))};
  }
};

// Keeps a NaN in x.
template <class V>
RDFML_INLINE V clip(V x, V low, V high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

// The values that one pixel may take.
template <class V>
struct Span {
  V least, most;

  // The bounds, widened to hold `clean`, so that clipping never moves a pixel away from it.
  static RDFML_INLINE Span of_bounds(V clean, const Limits<V>& limits) {
    return {clean < limits.low ? clean : limits.low, clean > limits.high ? clean : limits.high};
  }
  RDFML_INLINE Span within(V low, V high) const {
    return {low > least ? low : least, high < most ? high : most};
  }
};

// Gives a value that is stored as the T that a step needs. `Nearest` gives the nearest T.
template <class T, class Nearest>
struct Nudging {
  // The nearest T in the span, which holds `value` and `clean`.
  template <class V>
  static RDFML_INLINE V within(const Span<V>& span, V value, V /* clean */) {
    if constexpr (sizeof(T) == 2) {
      constexpr bool kHalf = std::is_same_v<T, Half>;
      // Between 0.6 and 1.2 of the gap to either neighbour, which rounds to that neighbour.
      constexpr float kNudge = kHalf ? 0.6f * 0x1p-10f : 0.6f * 0x1p-7f;
      const V nearest = Nearest{}(value), smallest = V{} + (kHalf ? 0x1p-14f : 0x1p-126f);
      const V size = nearest < 0 ? -nearest : nearest;
      const V nudge = kNudge * (size < smallest ? smallest : size);
      const V lower = nearest - nudge, higher = nearest + nudge;
      const V inside = nearest < span.least ? higher : nearest;
      return nearest > span.most ? lower : inside;
    }
    return value;
  }

  // The first T on the way from `value` to `clean`.
  template <class V>
  static RDFML_INLINE V towards(V value, V clean) {
    return within<V>({value < clean ? value : clean, value > clean ? value : clean}, value, clean);
  }
};

template <class Rounding, class V>
RDFML_INLINE V linf_step(V adv, V clean, V grad, const Limits<V>& limits) {
  const V zero{}, up = limits.step_size, down = grad < zero ? -up : zero;
  const V moved = adv + (grad > zero ? up : down);
  const auto span =
      Span<V>::of_bounds(clean, limits).within(clean - limits.eps, clean + limits.eps);
  const V inside = Rounding::within(span, clip(moved, span.least, span.most), clean);
  return clean == clean ? inside : clean;
}

// A 16-bit pixel is rounded towards the clean one, so that the sample stays in its ball.
template <class Rounding, class V>
RDFML_INLINE V l2_pixel(V clean, V offset, const Limits<V>& limits) {
  const auto bounds = Span<V>::of_bounds(clean, limits);
  return Rounding::towards(clip(clean + offset, bounds.least, bounds.most), clean);
}

// The squares of doubles can leave the range of doubles. If their sum says that they have, this is
// the power of two to multiply the values by before summing again; otherwise it is one.
RDFML_INLINE double l2_rescale(double squares) {
  return squares < 1e-280 ? 0x1p600 : (squares > 1e280 ? 0x1p-600 : 1);
}

// The square root of step_size / |grad|, from the squares of scale * grad. Applied twice, it stays
// in range for any gradient.
RDFML_INLINE double l2_root_gain(double step_size, double grad_squares, double scale) {
  return grad_squares == 0 ? 0 : sqrt(step_size / sqrt(grad_squares)) * sqrt(scale);
}

RDFML_INLINE double l2_shrink(double eps, double offset_squares) {
  const double length = sqrt(offset_squares);
  return length <= eps ? 1 : eps / length;
}

template <class A, class V>
RDFML_INLINE V l2_offset(V adv, V clean, V grad, A root_gain) {
  return (adv - clean) + (grad * root_gain) * root_gain;
}

}  // namespace rdfml
