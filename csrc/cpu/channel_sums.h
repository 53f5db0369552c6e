// The per-channel bookkeeping that the BN statistics and the fused BatchNorm share.
#pragma once

#include "common/bn_stats.h"
#include "cpu/vec.h"

namespace rdfml::RDFML_ISA {

// Terms summed in a float lane before they move to a double: rounding stays near one ulp.
constexpr int64_t kRun = 64;

// Two sums a channel for each part of the input.
struct ChannelSums {
  double* data;
  int64_t parts, channels;

  ChannelSums(Context& context, int64_t parts, int64_t channels)
      : data(context.scratch<double>(parts * 2 * channels)), parts(parts), channels(channels) {}

  double* of(int64_t part) const { return data + part * 2 * channels; }

  double* cleared(int64_t part) const {
    return static_cast<double*>(std::memset(of(part), 0, 2 * channels * sizeof(double)));
  }

  void total(double* out) const {
    std::memset(out, 0, 2 * channels * sizeof(double));
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t i = 0; i < 2 * channels; ++i) out[i] += of(part)[i];
    }
  }

  template <class A>
  void finish(const A* pivots, int64_t count, double* stats) const {
    total(stats);
    double *mean = stats, *var = stats + channels;
    for (int64_t c = 0; c < channels; ++c) {
      finish_moments(pivots[c], mean[c], var[c], count, mean[c], var[c]);
    }
  }
};

template <class T>
const Acc<T>* channel_pivots(const T* x, const ChannelShape& shape, Context& context) {
  Acc<T>* pivots = context.scratch<Acc<T>>(shape.channels);
  for (int64_t c = 0; c < shape.channels; ++c) pivots[c] = channel_pivot(x, shape, c);
  return pivots;
}

// Adds the deviations of a (rows, columns) matrix from the pivots, and their squares, to sums.
template <class T>
void add_rows(const T* x, int64_t rows, int64_t columns, const Acc<T>* pivots, double* sums) {
  // A tile of about 1,024 values stays in L1 while its columns are walked.
  const int64_t tile = greater(16, lesser(kRun, 1024 / columns));
  for (int64_t first = 0; first < rows; first += tile) {
    const int64_t last = lesser(rows, first + tile);
    // Several vectors at once hide the latency of their sums.
    const auto vectors = [&]<int Count>(int64_t c, int64_t n) RDFML_INLINE_LAMBDA {
      Vec<T> pivot[Count], total[Count] = {}, squares[Count] = {};
      for (int v = 0; v < Count; ++v) pivot[v] = load(pivots + c + v * kLanes<T>, n);
      for (int64_t row = first; row < last; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < Count; ++v) {
          const T* at = x + row * columns + c + v * kLanes<T>;
          // Hardware prefetchers do not follow a walk down columns.
          if (v * kLanes<T> * sizeof(T) % 64 == 0) __builtin_prefetch(at + tile * columns);
          const Vec<T> d = load(at, n) - pivot[v];
          total[v] += d;
          squares[v] += d * d;
        }
      }
      for (int v = 0; v < Count; ++v) {
        add_to(sums + c + v * kLanes<T>, total[v], n);
        add_to(sums + columns + c + v * kLanes<T>, squares[v], n);
      }
    };
    int64_t c = 0;
    for (; c + 4 * kLanes<T> <= columns; c += 4 * kLanes<T>)
      vectors.template operator()<4>(c, kLanes<T>);
    for_each_vector<T>(columns - c, [&](int64_t at, int64_t n) RDFML_INLINE_LAMBDA {
      vectors.template operator()<1>(c + at, n);
    });
  }
}

// The MomentLine of every channel, one array a field.
template <class A>
struct MomentLines {
  A *centre = nullptr, *offset = nullptr, *slope = nullptr;

  MomentLines() = default;
  MomentLines(const double* stats, const double* grad_stats, double factor,
              const ChannelShape& shape, Context& context)
      : centre(context.scratch<A>(3 * shape.channels)),
        offset(centre + shape.channels),
        slope(offset + shape.channels) {
    for (int64_t c = 0; c < shape.channels; ++c) {
      const MomentLine<A> line = moment_line<A>(stats, grad_stats, factor, shape, c);
      centre[c] = line.centre;
      offset[c] = line.offset;
      slope[c] = line.slope;
    }
  }

  RDFML_INLINE MomentLine<Vec<A>> at(int64_t c, int64_t n) const {
    return {load(centre + c, n), load(offset + c, n), load(slope + c, n)};
  }
};

}  // namespace rdfml::RDFML_ISA
