#include "cuda/windows.cuh"

namespace rdfml {
namespace {

// One thread's part of the forward pass, for its N channels.
template <class T, int N, bool Lean>
struct Forward {
  using A = Acc<T>;
  using Values = Pack<A, N>;
  using Stored = Raw<T, N>;

  const NormAct& a;
  Activation<A> act;
  Pack<Norm<A>, N> norms;
  Values pivots{}, sums{}, squares{};

  __device__ __forceinline__ Stored x(int64_t at) const {
    return fetch<N>(static_cast<const T*>(a.x) + at);
  }
  __device__ __forceinline__ Stored residual(int64_t at) const {
    return fetch<N>(static_cast<const T*>(a.residual) + at);
  }

  __device__ __forceinline__ void measure(const Values& x) {
    if (!Lean && a.stats) {
      for (int i = 0; i < N; ++i) add_deviation(x[i], pivots[i], sums[i], squares[i]);
    }
  }
  __device__ __forceinline__ Values normalised(Values x) const {
    for (int i = 0; i < N; ++i) x[i] = norms[i](x[i]);
    return x;
  }
  static __device__ __forceinline__ void add(Values& z, const Stored& residual) {
    for (int i = 0; i < N; ++i) z[i] += static_cast<A>(residual[i]);
  }
  __device__ __forceinline__ Values activated(Values z) const {
    if (a.swish == kSilu) {
      for (int i = 0; i < N; ++i) z[i] *= sigmoid<T>(z[i]);
    } else if (a.swish) {
      for (int i = 0; i < N; ++i) z[i] = hard_swish(z[i]);
    } else {
      for (int i = 0; i < N; ++i) z[i] = act(z[i]);
    }
    return z;
  }
  __device__ __forceinline__ void emit(int64_t to, const Values& z,
                                       const Pack<int, N>& places) const {
    if (a.codes) {
      Codes<N> codes{};
      for (int i = 0; i < N; ++i) codes.add(i, places[i] | act.template code<int>(z[i]));
      codes.write(a.codes + to);
    }
    store<N>(static_cast<T*>(a.y) + to, activated(z));
  }

  __device__ __forceinline__ void pixels(const Columns<N>& columns) {
    struct Inputs {
      Stored x, residual;
    };
    const auto get = [&](int64_t at) {
      return Inputs{x(at), a.residual ? residual(at) : Stored{}};
    };
    columns.template each<kAhead<N>>(a.in.pixels(), get, [&](int64_t at, const Inputs& in) {
      const Values values = widen(in.x);
      measure(values);
      Values z = normalised(values);
      if (a.residual) add(z, in.residual);
      emit(at, z, {});
    });
  }

  // Measures the cell's own pixels, and pools its window if it has one.
  template <Window W>
  __device__ __forceinline__ void pool(const Cell& cell, int64_t channel) {
    constexpr int kSide = W == Window::kMax3 ? 3 : 2;
    const int padding = kSide == 3 ? a.pool.padding : 0;
    const Patch patch(a.in, cell.image, 2 * cell.row - padding, 2 * cell.column - padding, channel);
    // Nine packs of eight do not fit beside the sums of the moments, so those come a row at a time.
    constexpr int kTogether = kSide == 3 && N == 8 && !Lean ? kSide : kSide * kSide;
    Stored raw[kTogether];
    Values best;
    Pack<int, N> places;
    for (int i = 0; i < N; ++i) {
      best[i] = W == Window::kMean ? 0 : -static_cast<A>(INFINITY);
      places[i] = (patch.top < 0) * kSide + (patch.left < 0);
    }
#pragma unroll
    for (int place = 0; place < kSide * kSide; ++place) {
#pragma unroll
      for (int next = place; place % kTogether == 0 && next < place + kTogether; ++next) {
        if (patch.has(next / kSide, next % kSide))
          raw[next - place] = x(patch.at(next / kSide, next % kSide));
      }
      const int down = place / kSide, across = place % kSide;
      if (!patch.has(down, across)) continue;
      const Values values = widen(raw[place % kTogether]);
      if (static_cast<unsigned>((down - padding) | (across - padding)) < 2) measure(values);
      Values z = normalised(values);
      if constexpr (W == Window::kMean) {
        z = activated(z);
        for (int i = 0; i < N; ++i) best[i] += z[i] / 4;
      } else {
        if (a.residual) add(z, residual(patch.at(down, across)));
        for (int i = 0; i < N; ++i) {
          places[i] = z[i] > best[i] ? place : places[i];
          best[i] = max_with_nan(best[i], z[i]);
        }
      }
    }
    if (cell.row >= a.out.height || cell.column >= a.out.width) return;
    const int64_t to = a.out.pixel(cell.image, cell.row, cell.column) + channel;
    W == Window::kMean ? store<N>(static_cast<T*>(a.y) + to, best) : emit(to, best, places);
  }

  static __device__ __forceinline__ A max_with_nan(A first, A second) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(A) == 4) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(first) : "f"(second));
      return first;
    }
#endif
    return (second > first) | (second != second) ? second : first;
  }
};

template <class T, int N, Window W, bool Lean>
RDFML_SHARING_KERNEL(kResident<Lean && N == 4 && W != Window::kMax3>)
norm_act_kernel(NormAct a, Activation<Acc<T>> act, Columns<N> columns, Partials partials) {
  using A = Acc<T>;
  Forward<T, N, Lean> pass{a, act, columns.by_channel([&](int64_t own) {
                             const Norm<A> norm = a.norm<A>(own);
                             if (columns.part() == 0) a.record(own, norm);
                             return norm;
                           })};
  const bool measures = !Lean && a.stats;
  if (measures) pass.pivots = pivots_from(static_cast<const T*>(a.x), a.in.by_channel(), columns);
  if (columns.active()) {
    if constexpr (W == Window::kNone) {
      pass.pixels(columns);
    } else {
      const int64_t channel = columns.channel(), cells = Cell::count(a.in);
#pragma unroll 1
      for (int64_t cell = columns.first_row(); cell < cells; cell += columns.step)
        pass.template pool<W>(Cell(a.in, cell), channel);
    }
  }
  if (measures) write_partials(columns, pass.sums, pass.squares, partials);
}

}  // namespace

template <>
void launch(const NormAct& a, Context& context) {
  dispatch_layer(
      a, !a.stats, {a.x, a.residual, a.y, a.codes}, [&]<class T, int N, Window W, bool Lean> {
        const Columns<N> columns(rows_of<W>(a.in), a.in.channels, W == Window::kNone ? 1 : 4);
        const Partials partials(context, a.in.channels, a.stats ? columns.parts : 0);
        start(norm_act_kernel<T, N, W, Lean>, columns.blocks(), context, a, a.activation<Acc<T>>(),
              columns, partials);
        if (!a.stats) return;
        start(finish_moments_kernel<T>, a.in.channels, context, static_cast<const T*>(a.x),
              a.in.by_channel(), partials, a.stats);
      });
}

}  // namespace rdfml
