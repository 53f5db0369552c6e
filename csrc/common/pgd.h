// One step of projected gradient ascent. In the templates, V is a scalar or a CPU vector of A.
#pragma once

#include "common/core.h"

namespace rdfml {

// All four arrays share one dense layout, samples outermost. `out` may be any of the inputs.
struct PgdStep {
  DType dtype;
  int64_t samples, sample_size;
  const void *adv, *clean, *grad;
  void* out;
  double step_size, eps, low, high;
  bool l2;
};

// Keeps a NaN in x.
template <class V>
RDFML_INLINE V clip(V x, V low, V high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

template <class A, class V>
RDFML_INLINE V linf_step(V adv, V clean, V grad, A step_size, A eps, A low, A high) {
  const V zero{}, up = zero + step_size;
  const V moved = adv + (grad > zero ? up : (grad < zero ? -up : zero));
  const V inside = clip<V>(moved, clean - eps, clean + eps);
  return clean == clean ? clip<V>(inside, zero + low, zero + high) : clean;
}

// The square root of step_size / |grad|. Applied twice, it stays in range for any float gradient.
RDFML_INLINE double l2_root_gain(double step_size, double grad_squares) {
  return grad_squares == 0 ? 0 : sqrt(step_size / sqrt(grad_squares));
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
