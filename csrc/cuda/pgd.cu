#include "common/pgd.h"
#include "cuda/runtime.cuh"

namespace rdfml {
namespace {

template <class T, int N>
struct Inputs {
  Pack<Acc<T>, N> adv, clean, grad;

  __device__ __forceinline__ Inputs(const PgdStep& a, int64_t at)
      : adv(load<N>(static_cast<const T*>(a.adv) + at)),
        clean(load<N>(static_cast<const T*>(a.clean) + at)),
        grad(load<N>(static_cast<const T*>(a.grad) + at)) {}
};

// Calls body(i, limits) for the N elements from `at` on, which lie in one sample.
template <class A, int N, class F>
__device__ __forceinline__ void for_each_limited(const PgdStep& a, int64_t at, const F& body) {
  if (a.uniform()) {
    const Limits<A> limits = a.limits<A>(0, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) body(i, limits);
    return;
  }
  const int64_t sample = at / a.sample_size, run = at / a.run;
  int64_t channel = run % a.channels, left = (run + 1) * a.run - at;
  Limits<A> limits = a.limits<A>(sample, channel);
#pragma unroll
  for (int i = 0; i < N; ++i, --left) {
    if (left == 0) {
      channel = channel + 1 == a.channels ? 0 : channel + 1;
      left = a.run;
      limits = a.limits<A>(sample, channel);
    }
    body(i, limits);
  }
}

// A thread a pack.
template <class T, int N>
RDFML_KERNEL linf_kernel(PgdStep a) {
  using A = Acc<T>;
  const int64_t at = thread_in_grid() * N;
  if (at >= a.samples * a.sample_size) return;
  Inputs<T, N> in(a, at);
  for_each_limited<A, N>(a, at, [&](int i, const Limits<A>& limits) {
    in.adv[i] = linf_step(in.adv[i], in.clean[i], in.grad[i], limits);
  });
  store<N>(static_cast<T*>(a.out) + at, in.adv);
}

// The gradient's norm, for doubles that again after rescaling, and the offset's.
template <class T>
constexpr int kNorms = std::is_same_v<T, double> ? 3 : 2;

// The step needs its norms in turn. Where `parts` blocks share a sample, each norm takes a launch
// that leaves its partial sums in `partials` (norms, samples, parts), and `known` norms are there
// already. One block alone finds them all itself.
template <class T, int N>
RDFML_KERNEL l2_kernel(PgdStep a, int64_t parts, int known, double* partials) {
  using A = Acc<T>;
  const int64_t sample = blockIdx.x / parts, part = blockIdx.x % parts, step = parts * kThreads * N;
  const int64_t first = sample * a.sample_size + (part * kThreads + threadIdx.x) * N;
  const int64_t end = (sample + 1) * a.sample_size;
  // Whether `total` is that of the whole sample. Squares are doubles: those of a saturated loss's
  // gradient are zero as floats.
  const auto sum_squares = [&](int norm, double& total, const auto& values_at) {
    const int64_t slot = (norm * a.samples + sample) * parts;
    if (norm < known) {
      total = block_sum(partials + slot, parts);
      return true;
    }
    for (int64_t at = first; at < end; at += step) {
      const Pack<A, N> values = values_at(at);
      for (int i = 0; i < N; ++i) total += static_cast<double>(values[i]) * values[i];
    }
    total = block_sum(total);
    if (parts > 1 && threadIdx.x == 0) partials[slot + part] = total;
    return parts == 1;
  };
  double of_grad = 0, of_offset = 0, scale = 1;
  const auto gradient = [&](int64_t at) { return load<N>(static_cast<const T*>(a.grad) + at); };
  if (!sum_squares(0, of_grad, gradient)) return;
  if constexpr (kNorms<T> == 3) {
    scale = l2_rescale(of_grad);
    const auto rescaled = [&](int64_t at) {
      Pack<A, N> values = gradient(at);
      for (int i = 0; i < N; ++i) values[i] *= scale;
      return values;
    };
    if (scale == 1 ? known == 1 : !sum_squares(1, of_grad = 0, rescaled)) return;
  }
  const A root_gain = l2_root_gain(a.step_size.at(sample, 0), of_grad, scale);
  const auto offsets = [&](Inputs<T, N> in) {
    for (int i = 0; i < N; ++i)
      in.adv[i] = l2_offset(in.adv[i], in.clean[i], in.grad[i], root_gain);
    return in.adv;
  };
  if (!sum_squares(kNorms<T> - 1, of_offset, [&](int64_t at) { return offsets({a, at}); })) return;
  const A shrink = l2_shrink(a.eps.at(sample, 0), of_offset);
  for (int64_t at = first; at < end; at += step) {
    const Inputs<T, N> in(a, at);
    Pack<A, N> values = offsets(in);
    for_each_limited<A, N>(a, at, [&](int i, const Limits<A>& limits) {
      values[i] = clip<A>(in.clean[i] + values[i] * shrink, limits.low, limits.high);
    });
    store<N>(static_cast<T*>(a.out) + at, values);
  }
}

}  // namespace

template <>
void launch(const PgdStep& a, Context& context) {
  const int64_t size = a.samples * a.sample_size;
  if (size == 0) return;
  dispatch_packed(a.dtype, {a.l2 || !a.uniform() ? a.sample_size : size},
                  {a.adv, a.clean, a.grad, a.out}, [&](auto type, auto width) {
                    using T = decltype(type);
                    constexpr int N = decltype(width)::value;
                    if (!a.l2)
                      return start(linf_kernel<T, N>, ceil_div(size / N, kThreads), context, a);
                    const int64_t parts = parts_for(a.sample_size / N, a.samples);
                    double* partials = parts > 1
                                           ? context.scratch<double>(kNorms<T> * a.samples * parts)
                                           : nullptr;
                    for (int known = 0; known < (parts > 1 ? kNorms<T> + 1 : 1); ++known) {
                      start(l2_kernel<T, N>, a.samples * parts, context, a, parts, known, partials);
                    }
                  });
}

}  // namespace rdfml
