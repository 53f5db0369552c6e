#include "common/block.h"

#include "cpu/channel_sums.h"

namespace rdfml::RDFML_ISA {
namespace {

// A band is two rows of an image: one row of windows. An odd last row is a band without windows.
struct Bands {
  ImageShape in, out;
  int64_t per_image;
  Partition split;

  explicit Bands(const ImageShape& shape)
      : in(shape),
        out(shape.pooled()),
        per_image(ceil_div(shape.height, 2)),
        split(shape.batch * per_image, kElementsPerThread / band_size()) {}

  int64_t band_size() const { return 2 * in.width * in.channels; }
  int64_t cost() const { return split.step * band_size(); }
  // The offset from a window's first element to the one at position 0..3.
  RDFML_INLINE int64_t corner(int i) const { return ((i / 2) * in.width + i % 2) * in.channels; }

  // Calls body(offset in x, offset in y, rows, windows) for each band of a part.
  template <class F>
  RDFML_INLINE void each(int64_t part, const F& body) const {
    for (int64_t band = split.begin(part); band < split.end(part); ++band) {
      const int64_t n = band / per_image, row = band % per_image;
      const bool whole = row < out.height;
      body(in.pixel(n, 2 * row, 0), out.pixel(n, row, 0), whole ? 2 : 1, whole ? out.width : 0);
    }
  }
};

template <class T>
void forward(const BlockForward& a, Context& context) {
  const Bands bands(a.shape);
  const int64_t channels = a.shape.channels;
  const T* x = static_cast<const T*>(a.x);
  const auto* affine = static_cast<const Acc<T>*>(a.affine);
  T* y = static_cast<T*>(a.y);
  uint8_t* winners = a.winner;
  const Acc<T>* pivots = a.stats ? channel_pivots(x, a.shape.by_channel(), context) : nullptr;
  const ChannelSums sums(context, a.stats ? bands.split.parts : 0, channels);
  parallel_for(bands.split.parts, bands.cost(), [=](int64_t part) {
    double* totals = pivots ? sums.cleared(part) : nullptr;
    bands.each(part, [&](int64_t in, int64_t out, int rows, int64_t windows) {
      // The band comes from memory for its moments, and from L1 for its windows.
      if (pivots) add_rows(x + in, rows * bands.in.width, channels, pivots, totals);
      for (int64_t w = 0; w < windows; ++w, in += 2 * channels, out += channels) {
        for_each_vector<T>(channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
          const Vec<T> scale = load(affine + c, n), shift = load(affine + channels + c, n);
          Vec<T> best{}, nan{};
          Ints<T> winner = Ints<T>{} + kNoWinner;
          for (int i = 0; i < 4; ++i) {
            const Vec<T> z = load(x + in + bands.corner(i) + c, n) * scale + shift;
            winner = z > best ? Ints<T>{} + i : winner;
            best = z > best ? z : best;
            nan = z == z ? nan : z;
          }
          store(y + out + c, best + nan, n);
          store_small<T>(winners + out + c, winner, n);
        });
      }
    });
  });
  if (a.stats) sums.finish(pivots, a.shape.by_channel().count(), a.stats);
}

template <class T>
void reduce(const BlockReduce& a, Context& context) {
  const Bands bands(a.shape);
  const int64_t channels = a.shape.channels;
  const T *x = static_cast<const T*>(a.x), *grad_y = static_cast<const T*>(a.grad_y);
  const auto* centres = static_cast<const Acc<T>*>(a.centre);
  const uint8_t* winners = a.winner;
  const ChannelSums sums(context, bands.split.parts, channels);
  parallel_for(bands.split.parts, bands.cost(), [=](int64_t part) {
    double* totals = sums.cleared(part);
    bands.each(part, [&](int64_t in, int64_t out, int, int64_t windows) {
      for_each_vector<T>(channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
        const Vec<T> centre = load(centres + c, n);
        Vec<T> by_scale{}, by_shift{};
        for (int64_t w = 0; w < windows; ++w) {
          const Ints<T> winner = load_small<T>(winners + out + w * channels + c, n);
          const Vec<T> incoming = load(grad_y + out + w * channels + c, n);
          const Vec<T> grad = winner == kNoWinner ? Vec<T>{} : incoming;
          Vec<T> won = centre;
          for (int i = 0; i < 4; ++i) {
            const T* at = x + in + 2 * w * channels + bands.corner(i) + c;
            __builtin_prefetch(at + bands.band_size(), 0, 2);
            const Vec<T> value = load(at, n);
            won = winner == i ? value : won;
          }
          by_scale += grad * (won - centre);
          by_shift += grad;
        }
        add_to(totals + c, by_scale, n);
        add_to(totals + channels + c, by_shift, n);
      });
    });
  });
  sums.total(a.sums);
}

template <class T, bool WithMoments>
void backward(const BlockBackward& a, Context& context) {
  const Bands bands(a.shape);
  const int64_t channels = a.shape.channels;
  const T *x = static_cast<const T*>(a.x), *grad_y = static_cast<const T*>(a.grad_y);
  const auto* scales = static_cast<const Acc<T>*>(a.affine);
  const uint8_t* winners = a.winner;
  T* grad_x = static_cast<T*>(a.grad_x);
  MomentLines<Acc<T>> lines;
  if (WithMoments) lines = {a.stats, a.grad_stats, 1, a.shape.by_channel(), context};
  parallel_for(bands.split.parts, bands.cost(), [=](int64_t part) {
    const auto through_moments = [&](int64_t at, int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
      if constexpr (!WithMoments) return Vec<T>{};
      const auto [centre, offset, slope] = lines.at(c, n);
      return offset + slope * (load(x + at + c, n) - centre);
    };
    bands.each(part, [&](int64_t in, int64_t out, int rows, int64_t windows) {
      for (int64_t w = 0; w < windows; ++w, out += channels) {
        for_each_vector<T>(channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
          const Ints<T> winner = load_small<T>(winners + out + c, n);
          const Vec<T> grad = load(grad_y + out + c, n) * load(scales + c, n);
          Vec<T> result[4];
          for (int i = 0; i < 4; ++i) {
            const Vec<T> base = through_moments(in + 2 * w * channels + bands.corner(i), c, n);
            result[i] = winner == i ? base + grad : base;
          }
          for (int i = 0; i < 4; ++i) {
            store(grad_x + in + 2 * w * channels + bands.corner(i) + c, result[i], n);
          }
        });
      }
      for (int row = 0; row < rows; ++row) {  // Pixels outside every window.
        for (int64_t column = 2 * windows; column < bands.in.width; ++column) {
          const int64_t at = in + bands.in.pixel(0, row, column);
          for_each_vector<T>(channels, [&](int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
            store(grad_x + at + c, through_moments(at, c, n), n);
          });
        }
      }
    });
  });
}

}  // namespace

template <>
void run(const BlockForward& a, Context& context) {
  dispatch(a.dtype, [&](auto type) { forward<decltype(type)>(a, context); });
}

template <>
void run(const BlockReduce& a, Context& context) {
  dispatch(a.dtype, [&](auto type) { reduce<decltype(type)>(a, context); });
}

template <>
void run(const BlockBackward& a, Context& context) {
  dispatch(a.dtype, [&](auto type) {
    using T = decltype(type);
    a.x ? backward<T, true>(a, context) : backward<T, false>(a, context);
  });
}

}  // namespace rdfml::RDFML_ISA
