#include "common/pgd.h"

#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {
namespace {

template <class T>
void linf(const PgdStep& a) {
  constexpr int64_t kChunk = 4096;  // Small enough to share the work evenly.
  const int64_t size = a.samples * a.sample_size;
  const Acc<T> step_size = a.step_size, eps = a.eps, low = a.low, high = a.high;
  parallel_for(ceil_div(size, kChunk), kChunk, [=](int64_t chunk) {
    const int64_t first = chunk * kChunk;
    const T *adv = static_cast<const T*>(a.adv) + first,
            *grad = static_cast<const T*>(a.grad) + first;
    const T* clean = static_cast<const T*>(a.clean) + first;
    T* out = static_cast<T*>(a.out) + first;
    for_each_vector<T>(lesser(kChunk, size - first), [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
      store(out + i,
            linf_step(load(adv + i, n), load(clean + i, n), load(grad + i, n), step_size, eps, low,
                      high),
            n);
    });
  });
}

// Squares are summed as doubles: a saturated loss has gradients whose float squares are zero.
template <class T, class F>
RDFML_INLINE double sum_squares(int64_t size, const F& values) {
  Vec<double> chains[2] = {};
  for_each_vector<T>(size, [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
    as_doubles(values(i, n),
               [&](int at, Vec<double> v) RDFML_INLINE_LAMBDA { chains[at > 0] += v * v; });
  });
  return sum(chains[0] + chains[1]);
}

// A sample comes from memory once and from cache for the later passes.
template <class T>
void l2(const PgdStep& a) {
  using A = Acc<T>;
  parallel_for(a.samples, a.sample_size, [=](int64_t sample) {
    const int64_t size = a.sample_size, first = sample * size;
    const T *adv = static_cast<const T*>(a.adv) + first,
            *grad = static_cast<const T*>(a.grad) + first;
    const T* clean = static_cast<const T*>(a.clean) + first;
    T* out = static_cast<T*>(a.out) + first;
    const auto gradient = [&](int64_t i, int64_t n)
                              RDFML_INLINE_LAMBDA { return load(grad + i, n); };
    const A root_gain = l2_root_gain(a.step_size, sum_squares<T>(size, gradient));
    const auto offset = [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
      return l2_offset(load(adv + i, n), load(clean + i, n), load(grad + i, n), root_gain);
    };
    const A shrink = l2_shrink(a.eps, sum_squares<T>(size, offset));
    const Vec<T> low = Vec<T>{} + static_cast<A>(a.low), high = Vec<T>{} + static_cast<A>(a.high);
    for_each_vector<T>(size, [&](int64_t i, int64_t n) RDFML_INLINE_LAMBDA {
      store(out + i, clip(load(clean + i, n) + offset(i, n) * shrink, low, high), n);
    });
  });
}

}  // namespace

template <>
void run(const PgdStep& a, Context&) {
  dispatch(a.dtype, [&](auto type) { a.l2 ? l2<decltype(type)>(a) : linf<decltype(type)>(a); });
}

}  // namespace rdfml::RDFML_ISA
