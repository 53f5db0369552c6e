#include "common/pgd.h"

#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {
namespace {

// Elements that one task takes: few enough to share the work evenly, and to stay in L1.
constexpr int64_t kChunk = 4096;

template <class T>
RDFML_INLINE Limits<Vec<T>> in_every_lane(const Limits<Acc<T>>& limits) {
  const Vec<T> zero{};
  return {zero + limits.step_size, zero + limits.eps, zero + limits.low, zero + limits.high};
}

template <class T>
struct Nearest {
  RDFML_INLINE Vec<T> operator()(Vec<T> v) const { return widen(narrow(v, T{}), T{}); }
};

template <class T>
struct Rounding : Nudging<T, Nearest<T>> {
  static RDFML_INLINE void put(T* p, Vec<T> v, int64_t n) { store(p, v, n); }
};

// A bfloat16 is the upper half of a float, so a carry from the lower half rounds it. That takes
// half the instructions. A NaN comes from the inputs or from arithmetic, so its lower half is zero.
template <>
struct Rounding<BFloat16> {
  using V = Vec<float>;

  static RDFML_INLINE V towards(V value, V clean) {
    const auto grows = (value < clean) ^ ((Ints<float>)value >> 31);
    return (V)((Bits32)value + ((Bits32)grows >> 16));
  }
  static RDFML_INLINE V within(const Span<V>& span, V value, V clean) {
    const V nearest = (V)(carried_to_nearest(value) & 0xffff0000);
    return (nearest < span.least) | (nearest > span.most) ? towards(value, clean) : nearest;
  }
  static RDFML_INLINE void put(BFloat16* p, V v, int64_t n) {
    store_bytes(p, upper_halves((Bits32)v), n * 2);
  }
};

// Calls body(offset, lanes, limits) along [begin, end) of a sample.
template <class T, class F>
RDFML_INLINE void for_each_limited(const PgdStep& a, int64_t sample, int64_t begin, int64_t end,
                                   const F& body) {
  using A = Acc<T>;
  constexpr int64_t kMostChannels = 4;
  if (a.run > 1 || a.channels > kMostChannels) {
    while (begin < end) {
      const int64_t run = begin / a.run, stop = lesser(end, (run + 1) * a.run);
      const auto limits = in_every_lane<T>(a.limits<A>(sample, run % a.channels));
      for_each_vector<T>(stop - begin, [&](int64_t i, int64_t n)
                                           RDFML_INLINE_LAMBDA { body(begin + i, n, limits); });
      begin = stop;
    }
    return;
  }
  // Channels-last images: the lanes' channels repeat after as many vectors as there are channels.
  Limits<A> of_channel[kMostChannels];
  Limits<Vec<T>> cycle[kMostChannels];
  const int64_t channels = a.channels;
  for (int64_t c = 0; c < channels; ++c) of_channel[c] = a.limits<A>(sample, c);
  for (int64_t v = 0, c = begin % channels; v < channels; ++v) {
    for (int lane = 0; lane < kLanes<T>; ++lane, c = c + 1 == channels ? 0 : c + 1) {
      cycle[v].step_size[lane] = of_channel[c].step_size;
      cycle[v].eps[lane] = of_channel[c].eps;
      cycle[v].low[lane] = of_channel[c].low;
      cycle[v].high[lane] = of_channel[c].high;
    }
  }
  int64_t phase = 0;
  for_each_vector<T>(end - begin, [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
    body(begin + i, n, cycle[phase]);
    phase = phase + 1 == channels ? 0 : phase + 1;
  });
}

template <class T>
struct Sample {
  const T *adv, *clean, *grad;
  T* out;

  RDFML_INLINE Sample(const PgdStep& a, int64_t index)
      : adv(static_cast<const T*>(a.adv) + index * a.sample_size),
        clean(static_cast<const T*>(a.clean) + index * a.sample_size),
        grad(static_cast<const T*>(a.grad) + index * a.sample_size),
        out(static_cast<T*>(a.out) + index * a.sample_size) {}
};

template <class T>
void linf(PgdStep a) {
  if (a.uniform()) {  // The batch is then one long sample.
    a.run = a.sample_size *= a.samples;
    a.samples = 1;
  }
  const int64_t chunks = ceil_div(a.sample_size, kChunk);
  parallel_for(a.samples * chunks, lesser(kChunk, a.sample_size), [=](int64_t task) {
    const int64_t begin = task % chunks * kChunk, end = lesser(begin + kChunk, a.sample_size);
    const Sample<T> s(a, task / chunks);
    for_each_limited<T>(
        a, task / chunks, begin, end,
        [=](int64_t i, int64_t n, const Limits<Vec<T>>& limits) RDFML_INLINE_LAMBDA {
          const auto result = linf_step<Rounding<T>>(load(s.adv + i, n), load(s.clean + i, n),
                                                     load(s.grad + i, n), limits);
          Rounding<T>::put(s.out + i, result, n);
        });
  });
}

// Squares are summed as doubles: a saturated loss has gradients whose float squares are zero.
template <class T, class F>
RDFML_INLINE double sum_squares(int64_t size, const F& values) {
  Vec<double> chains[2][2] = {};  // Independent sums hide FMA latency.
  const auto add = [&](int chain, int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
    as_doubles(values(i, n),
               [&](int at, Vec<double> v) RDFML_INLINE_LAMBDA { chains[chain][at > 0] += v * v; });
  };
  int64_t done = 0;
  for (; done + 2 * kLanes<T> <= size; done += 2 * kLanes<T>) {
    add(0, done, kLanes<T>);
    add(1, done + kLanes<T>, kLanes<T>);
  }
  for_each_vector<T>(size - done,
                     [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA { add(0, done + i, n); });
  return sum((chains[0][0] + chains[0][1]) + (chains[1][0] + chains[1][1]));
}

// A sample comes from memory once and from cache for the later passes. Each pass fetches a part of
// what the next needs, so that memory is never idle.
template <class T>
void l2(const PgdStep& a) {
  using A = Acc<T>;
  parallel_for(a.samples, a.sample_size, [=](int64_t sample) {
    const int64_t size = a.sample_size;
    const Sample<T> s(a, sample);
    double scale = 1, squares = sum_squares<T>(size, [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
                        __builtin_prefetch(s.adv + i, 0, 2);
                        return load(s.grad + i, n);
                      });
    if constexpr (std::is_same_v<T, double>) {
      if ((scale = l2_rescale(squares)) != 1) {
        squares = sum_squares<T>(size, [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
          return load(s.grad + i, n) * scale;
        });
      }
    }
    const A root_gain = l2_root_gain(a.step_size.at(sample, 0), squares, scale);
    const auto offset = [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
      return l2_offset(load(s.adv + i, n), load(s.clean + i, n), load(s.grad + i, n), root_gain);
    };
    const A shrink = l2_shrink(a.eps.at(sample, 0), sum_squares<T>(size, offset));
    for_each_limited<T>(
        a, sample, 0, size,
        [&](int64_t i, int64_t n, const Limits<Vec<T>>& limits) RDFML_INLINE_LAMBDA {
          __builtin_prefetch(s.grad + size + i, 0, 2);
          const auto result =
              l2_pixel<Rounding<T>>(load(s.clean + i, n), offset(i, n) * shrink, limits);
          Rounding<T>::put(s.out + i, result, n);
        });
  });
}

}  // namespace

template <>
void run(const PgdStep& a, Context&) {
  if (a.samples * a.sample_size == 0) return;
  dispatch(a.dtype, [&](auto type) { a.l2 ? l2<decltype(type)>(a) : linf<decltype(type)>(a); });
}

}  // namespace rdfml::RDFML_ISA
