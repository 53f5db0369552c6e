#include "common/block.h"
#include "cuda/channel_sums.cuh"

namespace rdfml {
namespace {

// A cell is a 2x2 window, or what an odd height or width leaves of one at the edge.
RDFML_INLINE int64_t cell_count(const ImageShape& s) {
  return s.batch * ceil_div(s.height, 2) * ceil_div(s.width, 2);
}

struct Cell {
  int64_t in, out, down, right;
  bool has_down, has_right;

  __device__ __forceinline__ Cell(const ImageShape& s, int64_t index, int64_t channel) {
    const int64_t columns = ceil_div(s.width, 2), rows = ceil_div(s.height, 2);
    const int64_t band = index / columns, column = index - band * columns;
    const int64_t n = band / rows, row = band - n * rows;
    in = s.pixel(n, 2 * row, 2 * column) + channel;
    out = s.pooled().pixel(n, row, column) + channel;
    down = s.width * s.channels, right = s.channels;
    has_down = 2 * row + 1 < s.height, has_right = 2 * column + 1 < s.width;
  }
  __device__ bool whole() const { return has_down && has_right; }
  __device__ bool has(int corner) const {
    return (corner < 2 || has_down) && (corner % 2 == 0 || has_right);
  }
  __device__ int64_t at(int corner) const { return in + corner / 2 * down + corner % 2 * right; }
};

template <int N>
using Winners = Pack<uint8_t, N>;

template <class T, int N>
RDFML_KERNEL block_forward_kernel(BlockForward a, Columns<N> columns, Partials partials) {
  using Values = Pack<Acc<T>, N>;
  const T* x = static_cast<const T*>(a.x);
  Values sums{}, squares{};
  if (columns.active()) {
    const int64_t channel = columns.channel(), step = columns.row_step(),
                  cells = cell_count(a.shape);
    const auto* affine = static_cast<const Acc<T>*>(a.affine) + channel;
    const Values scale = load<N>(affine), shift = load<N>(affine + a.shape.channels);
    const Values pivots = a.stats ? pivots_from<T, N>(x, a.shape.by_channel(), channel) : Values{};
    for (int64_t index = columns.first_row(); index < cells; index += step) {
      const Cell cell(a.shape, index, channel);
      Values best{};
      Winners<N> winners;
      for (int i = 0; i < N; ++i) winners[i] = kNoWinner;
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        if (!cell.has(corner)) continue;
        const Values values = load<N>(x + cell.at(corner));
        for (int i = 0; i < N; ++i) {
          add_deviation(values[i], pivots[i], sums[i], squares[i]);
          const Acc<T> z = values[i] * scale[i] + shift[i];
          winners[i] = z > best[i] ? corner : winners[i];
          best[i] = z > best[i] || z != z ? z : best[i];
        }
      }
      if (!cell.whole()) continue;
      store<N>(static_cast<T*>(a.y) + cell.out, best);
      *reinterpret_cast<Winners<N>*>(a.winner + cell.out) = winners;
    }
  }
  if (a.stats) write_partials(columns, sums, squares, partials);
}

template <class T, int N>
RDFML_KERNEL block_reduce_kernel(BlockReduce a, Columns<N> columns, Partials partials) {
  using Values = Pack<Acc<T>, N>;
  Values by_scale{}, by_shift{};
  if (columns.active()) {
    const int64_t channel = columns.channel(), step = columns.row_step(),
                  cells = cell_count(a.shape);
    const Values centre = load<N>(static_cast<const Acc<T>*>(a.centre) + channel);
    for (int64_t index = columns.first_row(); index < cells; index += step) {
      const Cell cell(a.shape, index, channel);
      if (!cell.whole()) continue;
      const Values grad = load<N>(static_cast<const T*>(a.grad_y) + cell.out);
      const Winners<N> winners = *reinterpret_cast<const Winners<N>*>(a.winner + cell.out);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const Values values = load<N>(static_cast<const T*>(a.x) + cell.at(corner));
        for (int i = 0; i < N; ++i) {
          if (winners[i] != corner) continue;
          by_scale[i] += grad[i] * (values[i] - centre[i]);
          by_shift[i] += grad[i];
        }
      }
    }
  }
  write_partials(columns, by_scale, by_shift, partials);
}

// A block a sum.
RDFML_KERNEL total_kernel(Partials partials, double* sums) {
  const double total =
      partials.total(blockIdx.x / partials.channels, blockIdx.x % partials.channels);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

template <class T, int N>
RDFML_KERNEL block_backward_kernel(BlockBackward a, Columns<N> columns) {
  using Values = Pack<Acc<T>, N>;
  if (!columns.active()) return;
  const int64_t channel = columns.channel(), step = columns.row_step(), cells = cell_count(a.shape);
  const Values scale = load<N>(static_cast<const Acc<T>*>(a.affine) + channel);
  MomentLine<Acc<T>> lines[N] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (a.x)
      lines[i] = moment_line<Acc<T>>(a.stats, a.grad_stats, 1, a.shape.by_channel(), channel + i);
  }
  for (int64_t index = columns.first_row(); index < cells; index += step) {
    const Cell cell(a.shape, index, channel);
    Values grad{};
    Winners<N> winners{};
    if (cell.whole()) {
      grad = load<N>(static_cast<const T*>(a.grad_y) + cell.out);
      winners = *reinterpret_cast<const Winners<N>*>(a.winner + cell.out);
    }
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (!cell.has(corner)) continue;
      Values values = a.x ? load<N>(static_cast<const T*>(a.x) + cell.at(corner)) : Values{};
      for (int i = 0; i < N; ++i)
        values[i] = lines[i](values[i]) + (winners[i] == corner ? grad[i] * scale[i] : 0);
      store<N>(static_cast<T*>(a.grad_x) + cell.at(corner), values);
    }
  }
}

}  // namespace

template <>
void launch(const BlockForward& a, Context& context) {
  dispatch_packed(
      a.dtype, {a.shape.channels}, {a.x, a.affine, a.y, a.winner}, [&](auto type, auto width) {
        using T = decltype(type);
        constexpr int N = decltype(width)::value;
        const Columns<N> columns(cell_count(a.shape), a.shape.channels);
        const Partials partials(context, a.shape.channels, a.stats ? columns.parts : 0);
        start(block_forward_kernel<T, N>, columns.blocks(), context, a, columns, partials);
        if (!a.stats) return;
        start(finish_moments_kernel<T>, a.shape.channels, context, static_cast<const T*>(a.x),
              a.shape.by_channel(), partials, a.stats);
      });
}

template <>
void launch(const BlockReduce& a, Context& context) {
  dispatch_packed(a.dtype, {a.shape.channels}, {a.x, a.centre, a.grad_y, a.winner},
                  [&](auto type, auto width) {
                    constexpr int N = decltype(width)::value;
                    const Columns<N> columns(cell_count(a.shape), a.shape.channels);
                    const Partials partials(context, a.shape.channels, columns.parts);
                    start(block_reduce_kernel<decltype(type), N>, columns.blocks(), context, a,
                          columns, partials);
                    start(total_kernel, 2 * a.shape.channels, context, partials, a.sums);
                  });
}

template <>
void launch(const BlockBackward& a, Context& context) {
  dispatch_packed(a.dtype, {a.shape.channels}, {a.x, a.affine, a.grad_y, a.winner, a.grad_x},
                  [&](auto type, auto width) {
                    constexpr int N = decltype(width)::value;
                    const Columns<N> columns(cell_count(a.shape), a.shape.channels);
                    start(block_backward_kernel<decltype(type), N>, columns.blocks(), context, a,
                          columns);
                  });
}

}  // namespace rdfml
