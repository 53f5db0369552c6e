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

// A thread a pack.
template <class T, int N>
RDFML_KERNEL linf_kernel(PgdStep a) {
  const int64_t at = thread_in_grid() * N;
  if (at >= a.samples * a.sample_size) return;
  const Acc<T> step_size = a.step_size, eps = a.eps, low = a.low, high = a.high;
  Inputs<T, N> in(a, at);
  for (int i = 0; i < N; ++i)
    in.adv[i] = linf_step(in.adv[i], in.clean[i], in.grad[i], step_size, eps, low, high);
  store<N>(static_cast<T*>(a.out) + at, in.adv);
}

// The step needs two norms in turn. Where `parts` blocks share a sample, each norm takes a launch
// that leaves its partial sums in `partials` (2, samples, parts), and `known` norms are there
// already. One block alone finds both itself.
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
  double of_grad = 0, of_offset = 0;
  if (!sum_squares(0, of_grad,
                   [&](int64_t at) { return load<N>(static_cast<const T*>(a.grad) + at); }))
    return;
  const A root_gain = l2_root_gain(a.step_size, of_grad);
  const auto offsets = [&](Inputs<T, N> in) {
    for (int i = 0; i < N; ++i)
      in.adv[i] = l2_offset(in.adv[i], in.clean[i], in.grad[i], root_gain);
    return in.adv;
  };
  if (!sum_squares(1, of_offset, [&](int64_t at) { return offsets({a, at}); })) return;
  const A shrink = l2_shrink(a.eps, of_offset), low = a.low, high = a.high;
  for (int64_t at = first; at < end; at += step) {
    const Inputs<T, N> in(a, at);
    Pack<A, N> values = offsets(in);
    for (int i = 0; i < N; ++i) values[i] = clip<A>(in.clean[i] + values[i] * shrink, low, high);
    store<N>(static_cast<T*>(a.out) + at, values);
  }
}

}  // namespace

template <>
void launch(const PgdStep& a, Context& context) {
  const int64_t size = a.samples * a.sample_size;
  if (size == 0) return;
  dispatch_packed(a.dtype, {a.l2 ? a.sample_size : size}, {a.adv, a.clean, a.grad, a.out},
                  [&](auto type, auto width) {
                    using T = decltype(type);
                    constexpr int N = decltype(width)::value;
                    if (!a.l2)
                      return start(linf_kernel<T, N>, ceil_div(size / N, kThreads), context, a);
                    const int64_t parts = parts_for(a.sample_size / N, a.samples);
                    double* partials =
                        parts > 1 ? context.scratch<double>(2 * a.samples * parts) : nullptr;
                    for (int known = 0; known < (parts > 1 ? 3 : 1); ++known) {
                      start(l2_kernel<T, N>, a.samples * parts, context, a, parts, known, partials);
                    }
                  });
}

}  // namespace rdfml
