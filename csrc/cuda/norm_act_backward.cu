#include "cuda/windows.cuh"

namespace rdfml {
namespace {

// Finds the gradient that reaches the sum of BatchNorm's output and the residual, for one thread's
// N channels. A `Lean` one has no x.
template <class T, int N, bool Lean>
struct Incoming {
  using A = Acc<T>;
  using Values = Pack<A, N>;
  using Stored = Raw<T, N>;

  const NormActBackward& a;
  Activation<A> act;
  int64_t channel;

  // A row of the table. It stays in the cache, where keeping it would take a register a channel.
  __device__ __forceinline__ Values field(int row) const {
    return load<N>(static_cast<const A*>(a.table) + row * a.in.channels + channel);
  }
  __device__ __forceinline__ bool has_x() const { return !Lean && a.x; }
  __device__ __forceinline__ Stored x(int64_t at) const {
    return has_x() ? fetch<N>(static_cast<const T*>(a.x) + at) : Stored{};
  }
  __device__ __forceinline__ Stored grad_y(int64_t at) const {
    return fetch<N>(static_cast<const T*>(a.grad_y) + at);
  }

  __device__ __forceinline__ Values by_codes(Values grad, const Codes<N>& codes) const {
    for (int i = 0; i < N; ++i) grad[i] = act.gradient(grad[i], codes[i]);
    return grad;
  }
  __device__ __forceinline__ Values by_input(Values grad, Values z) const {
    const Values mean = field(0), scale = field(1), bias = field(2);
    for (int i = 0; i < N; ++i) z[i] = (z[i] - mean[i]) * scale[i] + bias[i];
    if (a.swish == kSilu) {
      for (int i = 0; i < N; ++i) grad[i] = silu_gradient(grad[i], z[i], sigmoid<T>(z[i]));
    } else if (a.swish) {
      for (int i = 0; i < N; ++i) grad[i] = hard_swish_gradient(grad[i], z[i]);
    } else {
      for (int i = 0; i < N; ++i) grad[i] = act.gradient(grad[i], act.template code<int>(z[i]));
    }
    return grad;
  }

  // Calls use(offset, x, gradient) for each of the thread's pixels.
  template <Window W, class Use>
  __device__ __forceinline__ void each(const Columns<N>& columns, const Use& use) const {
    if constexpr (W == Window::kNone) {
      pixels(columns, use);
    } else {
      const int64_t cells = Cell::count(a.in);
#pragma unroll 1
      for (int64_t cell = columns.first_row(); cell < cells; cell += columns.step)
        unpool<W>(Cell(a.in, cell), use);
    }
  }

  template <class Use>
  __device__ __forceinline__ void pixels(const Columns<N>& columns, const Use& use) const {
    struct Inputs {
      Stored grad, x;
      Codes<N> codes;
    };
    const auto get = [&](int64_t at) {
      return Inputs{grad_y(at), x(at), a.codes ? Codes<N>::read(a.codes + at) : Codes<N>{}};
    };
    constexpr int kRows = Lean ? kAhead<N> : (kAhead<N> + 1) / 2;
    columns.template each<kRows>(a.in.pixels(), get, [&](int64_t at, const Inputs& in) {
      const Values grad = widen(in.grad), values = widen(in.x);
      use(at, values, a.codes || !has_x() ? by_codes(grad, in.codes) : by_input(grad, values));
    });
  }

  // Windows of three overlap, so a cell's pixels lie in up to two by two of them.
  template <Window W, class Use>
  __device__ __forceinline__ void unpool(const Cell& cell, const Use& use) const {
    constexpr int kSpan = W == Window::kMax3 ? 2 : 1, kSide = kSpan + 1;
    const int padding = kSide == 3 ? a.pool.padding : 0, back = kSpan - 1 - padding;
    const Patch pixels(a.in, cell.image, 2 * cell.row, 2 * cell.column, channel);
    const Patch windows(a.out, cell.image, cell.row - back, cell.column - back, channel);
    Stored inputs[4], grads[kSpan * kSpan] = {};
    Codes<N> codes[kSpan * kSpan] = {};
#pragma unroll
    for (int w = 0; w < kSpan * kSpan; ++w) {
      if (!windows.has(w / kSpan, w % kSpan)) continue;
      grads[w] = grad_y(windows.at(w / kSpan, w % kSpan));
      if (W != Window::kMean) codes[w] = Codes<N>::read(a.codes + windows.at(w / kSpan, w % kSpan));
    }
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      if (pixels.has(p / 2, p % 2)) inputs[p] = x(pixels.at(p / 2, p % 2));
    }
    Values passed[kSpan * kSpan];
#pragma unroll
    for (int w = 0; w < kSpan * kSpan; ++w)
      passed[w] = W == Window::kMean ? widen(grads[w]) : by_codes(widen(grads[w]), codes[w]);
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      if (!pixels.has(p / 2, p % 2)) continue;
      const Values values = widen(inputs[p]);
      Values grad{};
      if constexpr (W == Window::kMean) {
        for (int i = 0; i < N; ++i) grad[i] = passed[0][i] / 4;
        if (windows.has(0, 0)) grad = by_input(grad, values);
      } else {
#pragma unroll
        for (int w = 0; w < kSpan * kSpan; ++w) {
          const int down = p / 2 + padding + 2 * (back - w / kSpan);
          const int across = p % 2 + padding + 2 * (back - w % kSpan);
          if (down < 0 || down >= kSide || across < 0 || across >= kSide) continue;
          for (int i = 0; i < N; ++i) {
            const A share = (codes[w][i] & kWinnerBits) == down * kSide + across ? passed[w][i] : 0;
            grad[i] = kSpan == 1 ? share : grad[i] + share;
          }
        }
      }
      use(pixels.at(p / 2, p % 2), values, grad);
    }
  }
};

template <class T, int N, Window W>
RDFML_SHARING_KERNEL(kResident<false>)
affine_sums_kernel(NormActBackward a, Activation<Acc<T>> act, Columns<N> columns,
                   Partials partials) {
  Pack<Acc<T>, N> by_scale{}, by_bias{};
  if (columns.active()) {
    const Incoming<T, N, false> incoming{a, act, columns.channel()};
    const auto mean = incoming.field(0);
    incoming.template each<W>(columns, [&](int64_t, const auto& x, const auto& grad) {
      for (int i = 0; i < N; ++i) {
        by_scale[i] += grad[i] * (x[i] - mean[i]);
        by_bias[i] += grad[i];
      }
    });
  }
  write_partials(columns, by_scale, by_bias, partials);
}

// A block a channel.
template <class A>
RDFML_KERNEL finish_affine_kernel(NormActBackward a, Partials partials, double* all_grad_stats) {
  const double by_scale = partials.total(0, blockIdx.x), by_bias = partials.total(1, blockIdx.x);
  if (threadIdx.x == 0) a.finish<A>(blockIdx.x, by_scale, by_bias, all_grad_stats);
}

template <class T, int N, Window W, bool Lean>
RDFML_SHARING_KERNEL(kResident<Lean>)
norm_act_backward_kernel(NormActBackward a, Activation<Acc<T>> act, Columns<N> columns,
                         const double* grad_stats) {
  using A = Acc<T>;
  const bool through_moments = !Lean && grad_stats;
  Pack<MomentLine<A>, N> lines{};
  if (through_moments) {
    lines = columns.by_channel([&](int64_t own) {
      return moment_line<A>(a.stats, grad_stats, 1, a.in.by_channel(), own);
    });
  }
  if (!columns.active()) return;
  const Incoming<T, N, Lean> incoming{a, act, columns.channel()};
  const auto scale = incoming.field(1);
  incoming.template each<W>(columns, [&](int64_t at, const auto& x, auto grad) {
    if (a.grad_residual) store<N>(static_cast<T*>(a.grad_residual) + at, grad);
    for (int i = 0; i < N; ++i) grad[i] *= scale[i];
    if (through_moments) {
      for (int i = 0; i < N; ++i) grad[i] += lines[i](x[i]);
    }
    if (a.grad_x) store<N>(static_cast<T*>(a.grad_x) + at, grad);
  });
}

}  // namespace

template <>
void launch(const NormActBackward& a, Context& context) {
  dispatch_layer(
      a, !a.x, {a.grad_y, a.x, a.table, a.codes, a.grad_x, a.grad_residual},
      [&]<class T, int N, Window W, bool Lean> {
        const Columns<N> columns(rows_of<W>(a.in), a.in.channels, W == Window::kNone ? 1 : 4);
        const auto act = a.activation<Acc<T>>();
        double* all_grad_stats = a.training ? context.scratch<double>(2 * a.in.channels) : nullptr;
        if (a.grad_affine) {
          const Partials partials(context, a.in.channels, columns.parts);
          start(affine_sums_kernel<T, N, W>, columns.blocks(), context, a, act, columns, partials);
          start(finish_affine_kernel<Acc<T>>, a.in.channels, context, a, partials, all_grad_stats);
        }
        if (!a.grad_x && !a.grad_residual) return;
        start(norm_act_backward_kernel<T, N, W, Lean>, columns.blocks(), context, a, act, columns,
              a.training ? all_grad_stats : a.grad_stats);
      });
}

}  // namespace rdfml
