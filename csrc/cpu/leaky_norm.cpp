#include "common/leaky_norm.h"

#include "cpu/channel_sums.h"

namespace rdfml::RDFML_ISA {
namespace {

// The layer's constants for one vector of channels.
template <class T>
struct Layer {
  Vec<T> mean, inverse_std, weight, bias;
  Acc<T> leak;

  RDFML_INLINE Layer(const LeakyNormInput& a, int64_t c, int64_t n) : leak(a.leak) {
    const Acc<T>* column = static_cast<const Acc<T>*>(a.table) + c;
    mean = load(column, n);
    inverse_std = load(column + a.channels, n);
    weight = load(column + 2 * a.channels, n);
    bias = load(column + 3 * a.channels, n);
  }

  RDFML_INLINE Vec<T> standardise(Vec<T> x) const { return (x - mean) * inverse_std; }
  // `value` times LeakyReLU's slope at the standardised input `unit`.
  RDFML_INLINE Vec<T> gate(Vec<T> unit, Vec<T> value) const {
    return unit * weight + bias > 0 ? value : value * leak;
  }
};

// Calls body(layer, offset, channel, lanes) on each vector, in the order of memory.
template <class T, class F>
void for_each_pixel(const LeakyNormInput& a, const F& body) {
  parallel_for(a.pixels, a.channels, [=](int64_t pixel) {
    for_each_vector<T>(a.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
      body(Layer<T>(a, c, n), pixel * a.channels + c, c, n);
    });
  });
}

template <class T>
void forward(const LeakyNorm& a) {
  const T* x = static_cast<const T*>(a.x);
  T* y = static_cast<T*>(a.y);
  for_each_pixel<T>(a, [=](const Layer<T>& layer, int64_t at, int64_t, int64_t n) {
    const Vec<T> unit = layer.standardise(load(x + at, n));
    store(y + at, layer.gate(unit, unit * layer.weight + layer.bias), n);
  });
}

template <class T>
void parameter_gradients(const LeakyNormBackward& a, Context& context) {
  constexpr int64_t kTile = 16;  // Pixels that stay in L1 while their channels are walked.
  const T *x = static_cast<const T*>(a.x), *grad_y = static_cast<const T*>(a.grad_y);
  const Partition split(a.pixels, kElementsPerThread / a.channels);
  const ChannelSums sums(context, split.parts, a.channels);
  parallel_for(split.parts, split.step * a.channels, [=](int64_t part) {
    double* totals = sums.cleared(part);
    for (int64_t first = split.begin(part); first < split.end(part); first += kTile) {
      const int64_t end = lesser(split.end(part), first + kTile) * a.channels;
      for_each_vector<T>(a.channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        const Layer<T> layer(a, c, n);
        Vec<T> by_weight{}, by_bias{};
        for (int64_t at = first * a.channels + c; at < end; at += a.channels) {
          __builtin_prefetch(x + at + kTile * a.channels, 0, 2);
          __builtin_prefetch(grad_y + at + kTile * a.channels, 0, 2);
          const Vec<T> unit = layer.standardise(load(x + at, n));
          const Vec<T> grad = layer.gate(unit, load(grad_y + at, n));
          by_weight += grad * unit;
          by_bias += grad;
        }
        add_to(totals + c, by_weight, n);
        add_to(totals + a.channels + c, by_bias, n);
      });
    }
  });
  sums.total(a.sums);
}

template <class T>
void backward(const LeakyNormBackward& a, Context& context) {
  parameter_gradients<T>(a, context);
  const T *x = static_cast<const T*>(a.x), *grad_y = static_cast<const T*>(a.grad_y);
  T* grad_x = static_cast<T*>(a.grad_x);
  Acc<T>*slopes = context.scratch<Acc<T>>(2 * a.channels), *offsets = slopes + a.channels;
  for (int64_t i = 0; i < 2 * a.channels; ++i) slopes[i] = a.sums[i] / a.pixels;
  for_each_pixel<T>(a, [=](const Layer<T>& layer, int64_t at, int64_t c, int64_t n) {
    const Vec<T> unit = layer.standardise(load(x + at, n));
    const Vec<T> direct = layer.gate(unit, load(grad_y + at, n));
    const Vec<T> through_moments = load(offsets + c, n) + load(slopes + c, n) * unit;
    store(grad_x + at, (direct - through_moments) * layer.weight * layer.inverse_std, n);
  });
}

}  // namespace

template <>
void run(const LeakyNorm& a, Context&) {
  dispatch(a.dtype, [&](auto type) { forward<decltype(type)>(a); });
}

template <>
void run(const LeakyNormBackward& a, Context& context) {
  dispatch(a.dtype, [&](auto type) { backward<decltype(type)>(a, context); });
}

}  // namespace rdfml::RDFML_ISA
