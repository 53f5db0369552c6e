// BatchNorm, a residual addition, an activation and pooling in one pass, on channels-last data.
#pragma once

#include "common/image.h"

namespace rdfml {

// All that the backward pass needs of an output is one byte, its code: the position of the winner
// in its window, and whether that lay on one of the activation's outer pieces.
constexpr int kWinnerBits = 15, kBelowZero = 16, kAboveCap = 32;

// Slope times z up to zero, then z, then the cap. It never falls, so it commutes with max-pooling.
// V is A or a vector of A.
template <class A>
struct Activation {
  A slope, cap;

  template <class V>
  RDFML_INLINE V damped(V v) const {
    const V product = v * slope;
    return V{} + slope == 0 ? V{} : product;  // ReLU clears even an infinity.
  }
  template <class V>
  RDFML_INLINE V operator()(V z) const {
    const V below = damped(z), top = V{} + cap, above = z >= cap ? top : z;  // nvcc then selects.
    return z <= 0 ? below : above;
  }
  template <class I, class V>
  RDFML_INLINE I code(V z) const {
    return (z <= 0 ? I{} + kBelowZero : I{}) | (z >= cap ? I{} + kAboveCap : I{});
  }
  template <class V, class I>
  RDFML_INLINE V gradient(V grad, I code) const {
    const V below = damped(grad), passed = (code & kBelowZero) == 0 ? grad : below;
    return (code & kAboveCap) == 0 ? passed : V{};
  }
};

enum Swish { kNoSwish, kSilu, kHardSwish };  // as in ops/reference.py

// SiLU is z times its sigmoid.
template <class V>
RDFML_INLINE V silu_gradient(V grad, V z, V sigmoid) {
  return grad * sigmoid * (1 + z * (1 - sigmoid));
}

// Hard swish has a ramp from -3 to 3 in the sigmoid's place.
template <class V>
RDFML_INLINE V hard_swish(V z) {
  const V ramp = z + 3, low = ramp < 0 ? V{} : ramp;
  return z * (low > 6 ? V{} + 6 : low) * (1 / (V{} + 6));
}
template <class V>
RDFML_INLINE V hard_swish_gradient(V grad, V z) {
  const V inside = grad * (2 * z + 3) * (1 / (V{} + 6)), upper = z < 3 ? inside : grad;
  return z <= -3 ? V{} : upper;
}

struct Interval {
  int64_t begin, end;

  RDFML_INLINE int64_t size() const { return end - begin; }
};

// Square windows, two pixels apart. A size of one stands for no pooling.
struct Pooling {
  int size, padding;

  RDFML_INLINE bool active() const { return size > 1; }
  RDFML_INLINE int64_t side(int64_t input) const {
    return active() ? (input + 2 * padding - size) / 2 + 1 : input;
  }
  // Along one axis: the inputs of a window, the windows of an input, and an input's place in one.
  RDFML_INLINE Interval inputs(int64_t window, int64_t side) const {
    return {greater(0, 2 * window - padding), lesser(side, 2 * window - padding + size)};
  }
  RDFML_INLINE Interval windows(int64_t input, int64_t side) const {
    return {greater(0, (input + padding - size + 2) >> 1), lesser(side, (input + padding) / 2 + 1)};
  }
  RDFML_INLINE int place(int64_t input, int64_t window) const {
    return static_cast<int>(input + padding - 2 * window);
  }
};

struct NormActLayer {
  DType dtype;
  ImageShape in, out;
  Pooling pool;
  double slope, cap;
  // A swish in place of the slope and the cap, and the mean of 2x2 windows in place of the maximum.
  // No code can stand for either, so the backward pass works from x, and there is no residual.
  Swish swish;
  bool average;

  template <class A>
  RDFML_INLINE Activation<A> activation() const {
    return {static_cast<A>(slope), static_cast<A>(cap)};
  }
};

// One channel's constants, or a vector of channels'. A table holds each field as a row.
template <class V>
struct Norm {
  V mean, scale, bias, inverse_std;

  RDFML_INLINE V operator()(V x) const { return (x - mean) * scale + bias; }
};
constexpr int kNormFields = 4;

// Whatever is per channel has the type Acc. Any pointer but x, y and table may be null.
struct NormAct : NormActLayer {
  const void *x, *residual, *weight, *bias;
  void *running_mean, *running_var;
  const double* batch_stats;  // (2, C). If given, they normalise, and update the running ones.
  double momentum, eps;
  void *y, *table;
  uint8_t* codes;
  double* stats;  // (2, C), to be filled with the moments of x

  template <class A>
  RDFML_INLINE Norm<A> norm(int64_t c) const {
    const A mean = batch_stats ? batch_stats[c] : static_cast<A*>(running_mean)[c];
    const A var = batch_stats ? batch_stats[in.channels + c] : static_cast<A*>(running_var)[c];
    const A inverse_std = 1 / std::sqrt(var + static_cast<A>(eps));
    return {mean, weight ? static_cast<const A*>(weight)[c] * inverse_std : inverse_std,
            bias ? static_cast<const A*>(bias)[c] : 0, inverse_std};
  }

  // Called once for each channel.
  template <class A>
  RDFML_INLINE void record(int64_t c, const Norm<A>& norm) const {
    A* column = static_cast<A*>(table) + c;
    column[0] = norm.mean;
    column[in.channels] = norm.scale;
    column[2 * in.channels] = norm.bias;
    column[3 * in.channels] = norm.inverse_std;
    if (!batch_stats || !running_mean || momentum == 0) return;
    A &mean = static_cast<A*>(running_mean)[c], &var = static_cast<A*>(running_var)[c];
    const double unbiased = batch_stats[in.channels + c] * in.pixels() / (in.pixels() - 1);
    mean = (1 - momentum) * mean + momentum * batch_stats[c];
    var = (1 - momentum) * var + momentum * unbiased;
  }
};

// Without codes, the activation's pieces follow from x. Without x too, there was no activation.
struct NormActBackward : NormActLayer {
  const void *grad_y, *x, *table;
  const uint8_t* codes;
  const double *stats, *grad_stats;  // (2, C); either may be null
  bool training;                     // whether stats normalised x
  void *grad_x, *grad_residual;      // either may be null
  void* grad_affine;                 // Acc (2, C): by weight and bias. Never null in training.

  // From a channel's sums of grad * (x - mean) and of grad. In training, `all_grad_stats` gets
  // grad_stats plus what reaches the moments through the normalisation.
  template <class A>
  RDFML_INLINE void finish(int64_t c, double by_scale, double by_bias,
                           double* all_grad_stats) const {
    const int64_t second = in.channels + c;
    const double scale = static_cast<const A*>(table)[second];
    const double inverse_std = static_cast<const A*>(table)[3 * in.channels + c];
    static_cast<A*>(grad_affine)[c] = by_scale * inverse_std;
    static_cast<A*>(grad_affine)[second] = by_bias;
    if (!training) return;
    all_grad_stats[c] = (grad_stats ? grad_stats[c] : 0) - scale * by_bias;
    all_grad_stats[second] =
        (grad_stats ? grad_stats[second] : 0) - scale * by_scale * inverse_std * inverse_std / 2;
  }
};

}  // namespace rdfml
